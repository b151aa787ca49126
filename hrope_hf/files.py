"""Output folders and files that are never overwritten by accident or left half-written."""

import json
import os
from pathlib import Path
from typing import Any


def claim_folder(folder: str | Path, *, resume: bool = False, create: bool = True) -> Path:
    """Return `folder`, after checking that it is new or empty, or that the caller means to resume in it."""
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file. Choose a folder for the output.")
    if path.is_dir() and any(path.iterdir()) and not resume:
        raise FileExistsError(
            f"{path} already exists and isn't empty. Choose another --out, delete the folder, "
            "or, to continue "
            "interrupted training or analysis, pass --resume."
        )
    if create:
        path.mkdir(parents=True, exist_ok=True)
    return path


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


def write_json(path: str | Path, value: Any) -> None:
    """Write strict JSON, atomically."""
    write_atomically(Path(path), (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def read_json(path: str | Path) -> Any:
    try:
        return json.loads(Path(path).read_text(encoding="utf-8"))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is damaged: {error}. Restore it, or start again in a new folder.") from None


def public_name(source: object) -> str:
    """What to call a corpus or a checkpoint in a file that may be published: never a local path."""
    if not isinstance(source, str | os.PathLike):
        return f"({type(source).__name__} in memory)"
    path = Path(source)
    is_local = path.is_absolute() or path.exists() or str(source).startswith((".", "~"))
    return (path.name or path.resolve().name) if is_local else str(source)
