"""Runs the hybrid models of Hugging Face transformers on deltarelay. Importing this does not import transformers."""

from ._families import register_family
from ._logprobs import token_logprobs
from ._sharding import shard_batch, unshard
from ._switch import disable, enable
from ._trainer import context_parallel

__all__ = ["context_parallel", "disable", "enable", "register_family", "shard_batch", "token_logprobs", "unshard"]
