"""Sparse attention: the selection of keys, attention over them, and the loss that trains the indexer."""
