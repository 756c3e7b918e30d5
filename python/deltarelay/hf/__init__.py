"""Runs the hybrid models of Hugging Face transformers on deltarelay. Importing this does not import transformers."""

from ._logprobs import token_logprobs
from ._sharding import shard_batch, unshard
from ._switch import disable, enable

__all__ = ["disable", "enable", "shard_batch", "token_logprobs", "unshard"]
