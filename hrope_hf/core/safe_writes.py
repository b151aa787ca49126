"""Files that are never left half-written."""

import json
import os
from pathlib import Path

import msgspec

from .types import Fields, Record, StrPath


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that a reader finds either the old content or all of the new."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: StrPath, value: Fields) -> None:
    """Write strict JSON, atomically."""
    write_atomically(Path(path), (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def read_json(path: StrPath) -> Record:
    """Read a JSON object."""
    try:
        return msgspec.json.decode(Path(path).read_bytes(), type=dict)
    except msgspec.DecodeError as error:
        raise ValueError(f"{path} is damaged: {error}. Restore it, or start again in a new folder.") from None
