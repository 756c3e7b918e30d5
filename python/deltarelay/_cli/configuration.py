"""Reads the config.json of a transformers model. The library makes sense of its keys."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path


def read_settings(path: Path) -> dict[str, str]:
    """`path` is the file, or a folder that holds it."""
    file = path / "config.json" if path.is_dir() else path
    try:
        return settings_of(json.loads(file.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"plan: {file} must hold a JSON object: {error}") from None


def settings_of(document: object) -> dict[str, str]:
    """Each value's text by its path, as in `text_config.layer_types[3]`."""
    if not isinstance(document, dict):
        raise ValueError(f"got {json.dumps(document):.40}")
    return {path.removeprefix("."): text for path, text in _flattened("", document)}


def _flattened(path: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        yield path, "{...}"
        for key, member in value.items():
            yield from _flattened(f"{path}.{json.dumps(key)[1:-1]}", member)
    elif isinstance(value, list):
        yield path, "[...]"
        for index, item in enumerate(value):
            yield from _flattened(f"{path}[{index}]", item)
    else:
        yield path, json.dumps(value)
