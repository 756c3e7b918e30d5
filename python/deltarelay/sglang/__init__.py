"""A plugin that runs SGLang's GDN and KDA recurrences on deltarelay. Importing this does not import SGLang."""

from ._plugin import register

__all__ = ["register"]
