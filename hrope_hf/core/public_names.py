"""What to call the user's files in a record that may be published: never by a local path."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch

from .types import Fields, Record


def public_name(source: object) -> str:
    """A corpus's or a checkpoint's Hub name, or the last part of its path."""
    if not isinstance(source, str | os.PathLike):
        return f"({type(source).__name__} in memory)"
    path = Path(source)
    # Unlike Path.exists, os.path.exists takes a text that is too long to be a file's name.
    is_local = path.is_absolute() or os.path.exists(path) or str(source).startswith((".", "~"))  # noqa: PTH110
    return (path.name or path.resolve().name) if is_local else str(source)


def without_paths(settings: Fields, *, inputs: bool = False) -> Record:
    """`settings` as JSON data, with each absolute path cut to its last part.

    With `inputs`, so is a relative path that exists. That won't do for outputs, whose record would then
    change once they are written.
    """

    def public(value: object) -> object:
        if isinstance(value, Mapping):
            return {str(name): public(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [public(item) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, torch.dtype | torch.device):
            return str(value)
        if not isinstance(value, str):
            return public_name(value)
        name, equals, source = value.partition("=")
        if equals and Path(source).is_absolute():
            return f"{name}={public(source)}"
        is_path = Path(value).is_absolute() or value.startswith("~/") or (inputs and os.path.exists(value))  # noqa: PTH110
        return public_name(value) if is_path else value

    return {name: public(value) for name, value in settings.items()}
