"""What a source names: its splits, and a way to read each from the start."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import datasets

from .documents import Document, Notes
from .files import (
    CUTS,
    FORMATS,
    SPLIT_NAMES,
    TEXT_FORMATS,
    assign_splits,
    file_format,
    list_folder,
    list_stdlib,
    read_file,
)
from .hub import HUB_ID, HUB_PREFIX, open_hub_dataset
from .records import read_records

Source: TypeAlias = (
    str | os.PathLike[str] | Sequence[Any] | Mapping[str, Any] | datasets.Dataset | datasets.IterableDataset
)
Reader: TypeAlias = Callable[[Notes], Iterator[Document]]

STDLIB = "python-stdlib"
UNSPLIT = ""
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class OpenSource:
    name: str  # for messages
    splits: dict[str, Reader]  # the one key UNSPLIT where the source has none
    skipped_files: tuple[tuple[str, str], ...] = ()  # why, and which


def open_source(source: Source, text_column: str | None, config: str | None, streaming: bool) -> OpenSource:
    if not isinstance(source, str | os.PathLike):
        return _open_objects(source, "the corpus", text_column)
    location, config = _take_config(os.fspath(source), config)
    if location == STDLIB:
        return _open_files(STDLIB, list_stdlib(), text_column, config, find_splits=False)
    path = Path(location).expanduser()
    if location and _exists(path):
        return _open_path(path, text_column, config)
    if _WILDCARD.search(location) and "://" not in location:
        return _open_glob(path, text_column, config)
    repo_id = location.removeprefix(HUB_PREFIX)
    looks_local = file_format(path) in FORMATS or _exists(path.parent) or not isinstance(source, str)
    if HUB_ID.fullmatch(repo_id) and (repo_id != location or not looks_local):
        return _open_objects(open_hub_dataset(repo_id, config, streaming), repo_id, text_column)
    raise FileNotFoundError(
        f"No such file or folder: {location!r:.200}. A source is a path, a glob, {STDLIB!r}, or a Hub "
        f"dataset as OWNER/NAME ({HUB_PREFIX}OWNER/NAME if it looks like a path). In Python, pass "
        "texts in a list."
    )


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises on a text passed in place of a path)


def _take_config(source: str, config: str | None) -> tuple[str, str | None]:
    """Separate "name:config". A file whose name has a colon, and a Windows drive, stay whole."""
    match = re.fullmatch(r"(..+):([\w.-]+)", source)
    if match is None or _exists(Path(source).expanduser()):
        return source, config
    if config not in (None, match[2]):
        raise ValueError(
            f"{source!r} names the config {match[2]!r}, but {config!r} was also given. Drop one."
        )
    return match[1], match[2]


def _open_path(path: Path, text_column: str | None, config: str | None) -> OpenSource:
    if path.is_dir():
        saved = (path / "state.json").exists() and (path / "dataset_info.json").exists()
        if saved or (path / "dataset_dict.json").exists():
            return _open_objects(datasets.load_from_disk(str(path)), str(path), text_column)
        files = {file.relative_to(path).as_posix(): file for file in list_folder(path)}
        return _open_files(str(path), files, text_column, config, find_splits=True)
    if not path.is_file():
        raise ValueError(
            f"{path} is a pipe or a device, and a corpus is read more than once. Save it to a file."
        )
    return _open_files(str(path), {path.name: path}, text_column, config, find_splits=False)


def _open_glob(pattern: Path, text_column: str | None, config: str | None) -> OpenSource:
    root = next(parent for parent in pattern.parents if _exists(parent))
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    files = {}
    for match in (root / name for name in matches):
        for file in list_folder(match) if match.is_dir() else [match]:
            files[file.relative_to(root).as_posix()] = file
    if not files:
        raise FileNotFoundError(f"No file matches {str(pattern)!r:.200}. In Python, pass texts in a list.")
    # A pattern such as "test-*.jsonl" selects files, so one split name alone doesn't count.
    several = len(set(assign_splits(list(files)).values())) > 1
    return _open_files(str(pattern), files, text_column, config, find_splits=several)


def _open_files(
    name: str, files: dict[str, Path], text_column: str | None, cut: str | None, *, find_splits: bool
) -> OpenSource:
    readable = sorted(key for key, path in files.items() if file_format(path) in FORMATS)
    if not readable:
        raise ValueError(
            f"{name}: found no {', '.join(FORMATS)} file (gzipped or not). Save the text as one."
        )
    if cut is not None and (
        cut not in CUTS or all(file_format(files[key]) not in TEXT_FORMATS for key in readable)
    ):
        raise ValueError(
            f"{name}: the config {cut!r} doesn't apply. Plain text files take 'chunks' or 'lines'; other "
            "local files take none."
        )
    assigned = (assign_splits(readable) if find_splits else {}) or dict.fromkeys(readable, UNSPLIT)
    skipped = [("skipped files of other types", key) for key in sorted(files.keys() - set(readable))]
    skipped += [("skipped files outside the splits", key) for key in readable if key not in assigned]

    def read(split: str, notes: Notes) -> Iterator[Document]:
        for key in assigned:
            if assigned[key] == split:
                yield from read_file(files[key], key, notes, text_column=text_column, cut=cut)

    order = [split for split in (UNSPLIT, "train", "validation", "test") if split in assigned.values()]
    return OpenSource(name, {split: partial(read, split) for split in order}, tuple(skipped))


def _open_objects(source: Any, name: str, text_column: str | None) -> OpenSource:
    """A list or a Dataset, or a mapping from split names to those."""
    splits: dict[str, Reader] = {}
    for split, rows in source.items() if isinstance(source, Mapping) else [(UNSPLIT, source)]:
        if not isinstance(rows, list | tuple | datasets.Dataset | datasets.IterableDataset):
            raise ValueError(
                f"Can't read a corpus from a {type(rows).__name__}. Give a path, a Hub dataset id, a list of "
                "strings, a datasets.Dataset, or a dictionary of splits that are lists or Datasets."
            )
        usual = SPLIT_NAMES.get(split, split)
        key = str(split) if split != usual and usual in (*source, *splits) else str(usual)
        splits[key] = partial(_read_object, rows, name, key, text_column)
    return OpenSource(name, splits)


def _read_object(rows: Any, name: str, split: str, text_column: str | None, _: Notes) -> Iterator[Document]:
    if hasattr(rows, "with_format"):
        rows = rows.with_format(None)
    where = f"{name}, {split}" if split else name
    return read_records(
        ((f"{where}, row {index}", row) for index, row in enumerate(rows)), split or "row", text_column
    )
