"""A plugin that runs vLLM's GDN and KDA layers on deltarelay. Importing this does not import vLLM."""

from ._plugin import register

__all__ = ["register"]
