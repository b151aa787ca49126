"""Local files: which ones to read, which split each belongs to, and the documents in one."""

import os
import re
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from .decoding import read_lines
from .documents import MAX_DOCUMENT_CHARACTERS, Document, Notes, too_long
from .json_rows import read_json
from .records import read_records, regroup_wikitext, sniff_wikitext
from .tables import read_csv, read_parquet

TEXT_FORMATS = (".txt", ".md", ".py", ".raw", ".tokens")  # the last two are WikiText's own
FORMATS = (*TEXT_FORMATS, ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
CUTS = ("chunks", "lines")
CHUNK_CHARACTERS = 10_000
SPLIT_NAMES = {
    "train": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
}
_SPLIT_IN_NAME = re.compile(rf"(?:.*[-_.])?({'|'.join(SPLIT_NAMES)})(?:[-_.]?\d[\w-]*)?")
_ABOUT_THE_DATA = re.compile(r"readme|licen[cs]e|dataset_infos?")
_STDLIB_LEFT_OUT = re.compile(
    r"(^|/)(tests?|idle_test|__phello__|encodings|pydoc_data|config-[^/]*)/"
    r"|^(_sysconfigdata.*|_opcode_metadata|html/entities|re/_casefix|keyword|stringprep|token|sitecustomize)\.py$"
)


def file_format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def list_folder(folder: Path) -> list[Path]:
    """Every file under a folder, but not hidden ones, caches or installed packages."""

    def refuse(error: OSError) -> None:
        raise error

    files, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        left_out = ("__pycache__", "__MACOSX", "site-packages", "dist-packages")
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in left_out)
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return files


def list_stdlib() -> dict[str, Path]:
    """The interpreter's own modules by relative path, without tests, generated tables and empty files."""
    root = Path(sysconfig.get_path("stdlib"))
    files = {path.relative_to(root).as_posix(): path for path in list_folder(root) if path.suffix == ".py"}
    return {
        name: path
        for name, path in files.items()
        if not _STDLIB_LEFT_OUT.search(name) and path.stat().st_size
    }


def assign_splits(names: list[str]) -> dict[str, str]:
    """The split of each file that has one; empty where the names don't describe a split dataset."""
    data = [name for name in names if not _ABOUT_THE_DATA.fullmatch(_stem(name))]
    loose = {name: split for name in data if (split := _split_of(name))}
    if len(loose) == len(data):
        return loose
    # Among other files, only the plainest names count: a story may be called "the-last-train.txt".
    plain = {name: split for name, split in loose.items() if "/" not in name and _stem(name) in SPLIT_NAMES}
    return plain if "train" in plain.values() and len(set(plain.values())) > 1 else {}


def _stem(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).stem


def _split_of(name: str) -> str | None:
    folder, nested, _ = name.lower().partition("/")
    if nested and folder in SPLIT_NAMES:
        return SPLIT_NAMES[folder]
    match = _SPLIT_IN_NAME.fullmatch(_stem(name))
    return SPLIT_NAMES[match[1]] if match and file_format(Path(name)) != ".py" else None


def read_file(
    path: Path, name: str, notes: Notes, *, text_column: str | None, cut: str | None
) -> Iterator[Document]:
    """The documents in one file, not yet cleaned. `name` is what their ids are made from."""
    match file_format(path):
        case ".jsonl" | ".ndjson" | ".json":
            rows = read_json(path, notes, text_column)
        case ".csv" | ".tsv":
            rows = read_csv(path, notes, text_column)
        case ".parquet":
            rows = read_parquet(path)
        case _:
            return _read_text(path, name, notes, cut)
    return read_records(rows, name, text_column)


def _read_text(path: Path, name: str, notes: Notes, cut: str | None) -> Iterator[Document]:
    def numbered() -> Iterator[Document]:
        for number, line in enumerate(read_lines(path, notes), 1):
            yield Document(f"{name}#{number - 1}", line, f"{path}, line {number}")

    if cut == "lines":
        yield from numbered()
    elif cut == "chunks":
        for number, text in enumerate(_chunks(read_lines(path, notes))):
            yield Document(f"{name}#{number}", text, f"{path}, chunk {number}")
    elif _is_wikitext(path):
        yield from regroup_wikitext(numbered(), name)
    else:
        lines, size = [], 0
        for line in read_lines(path, notes):
            lines.append(line)
            size += len(line)
            if size > MAX_DOCUMENT_CHARACTERS:
                raise too_long(str(path))
        yield Document(name, "".join(lines), str(path))


def _is_wikitext(path: Path) -> bool:
    return sniff_wikitext(Document("", line, "") for line in read_lines(path, Notes()))[0]


def _chunks(lines: Iterable[str]) -> Iterator[str]:
    """Cut after a blank line once a chunk is full, or at any line end once it is twice that."""
    chunk: list[str] = []
    size, after_blank = 0, False
    for line in lines:
        visible = len(line.strip())
        if visible and size >= (CHUNK_CHARACTERS if after_blank else 2 * CHUNK_CHARACTERS):
            yield "".join(chunk)
            chunk, size = [], 0
        chunk.append(line)
        size += visible
        after_blank = not visible
    yield "".join(chunk)
