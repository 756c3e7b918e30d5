"""Runs the hybrid models of Hugging Face transformers on deltarelay. Importing this does not import transformers."""

from ._sharding import shard_batch
from ._switch import disable, enable

__all__ = ["disable", "enable", "shard_batch"]
