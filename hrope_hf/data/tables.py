"""Rows from CSV and Parquet files, streamed, each with its place in the file."""

import csv
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from .decoding import open_bytes, read_lines
from .documents import MAX_DOCUMENT_CHARACTERS, Notes, too_long
from .records import Row, column_key, text_names

_DELIMITERS = (",", ";", "\t", "|")
_NO_DELIMITER = "\x1f"
_HEADER_SEARCH_LINES = 30
_LONGEST_HEADER = 20_000


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    padded: bool = False  # a space follows each delimiter


def read_csv(path: Path, notes: Notes, text_column: str | None) -> Iterator[Row]:
    """Yield the rows under the header, which is the first line that names the text column."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARACTERS))
    header = _find_header(path, text_column)
    lines, width = read_lines(path, notes), len(header.names)
    for number, line in enumerate(islice(lines, header.line), 1):
        if number < header.line and line.strip():
            notes.add("skipped lines above the header", f"{path.name}, line {number}")
    quoted = header.delimiter != "\t" or _is_quoted_tsv(path, header.line)
    reader = csv.reader(
        lines,
        delimiter=header.delimiter,
        skipinitialspace=header.padded,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    while True:
        place = f"{path}, line {header.line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(place) from None
            raise ValueError(
                f"{place}: a quotation mark in this row is unclosed or misplaced ({error}). Put the cell in "
                'quotes and double the quotes inside it ("").'
            ) from None
        if cells is None:
            return
        if not "".join(cells).strip():
            yield place, None
        elif width > 1 and [cell.strip() for cell in cells[:width]] == header.names:
            notes.add("skipped repeats of the header", place)
        elif len(cells) < width or "".join(cells[width:]).strip():
            raise ValueError(
                f"{place}: {len(cells)} cells, but the header on line {header.line} has {width}. Put "
                f"quotes around text that holds {header.delimiter!r} or a line end, or remove the row."
            )
        else:
            yield place, dict(zip(header.names, cells, strict=False))


def _find_header(path: Path, text_column: str | None) -> _Header:
    wanted = text_names(text_column)
    head = list(islice(read_lines(path, Notes()), _HEADER_SEARCH_LINES))
    visible = [(number, line) for number, line in enumerate(head, 1) if line.strip()]
    if not visible and len(head) < _HEADER_SEARCH_LINES:
        return _Header(len(head), ",", [])
    candidates = [_as_header(number, line, wanted) for number, line in visible]
    for header, following in pairwise([*candidates, None]):
        if header is None or (len(header.names) == 1 and following and len(following.names) > 1):
            continue  # a title, even one that reads "Text"
        matches = [column_key(name) for name in header.names if column_key(name) in wanted]
        if len(matches) > len(set(matches)):
            raise ValueError(f"{path}, line {header.line}: two columns are named {matches[0]!r}. Rename one.")
        above = _cells(head[header.line - 2], header.delimiter) if header.line > 1 else []
        if not text_column and "text" not in matches and len(above) == len(header.names) > 1 and all(above):
            break  # a row of data that holds a word such as "article", under the real header
        return header
    number, line = visible[0] if visible else (1, "")
    raise ValueError(
        f"{path}, line {number}: no header with a column named {' or '.join(map(repr, wanted))}; the file "
        f"starts with {line.strip()!r:.100}. Name the column with --text-column (text_column= in Python), "
        "or add a header."
    )


def _as_header(number: int, line: str, wanted: tuple[str, ...]) -> _Header | None:
    for delimiter in _DELIMITERS if len(line) <= _LONGEST_HEADER else ():
        names = _cells(line, delimiter)
        if any(column_key(name) in wanted for name in names):
            if len(names) == 1:  # spreadsheets don't always quote a lone column's commas
                return _Header(number, _NO_DELIMITER, names)
            while not names[-1]:
                names.pop()
            return _Header(number, delimiter, names, padded=f"{delimiter} " in line)
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _is_quoted_tsv(path: Path, header_line: int) -> bool:
    """Spreadsheets quote tab-separated cells; most scripts don't, and their quotation marks are text."""
    try:
        for _ in csv.reader(
            islice(read_lines(path, Notes()), header_line, None), delimiter="\t", strict=True
        ):
            pass
    except csv.Error:
        return False
    return True


def read_parquet(path: Path) -> Iterator[Row]:
    with ExitStack() as stack:
        file = stack.enter_context(open_bytes(path))
        if path.suffix.lower() == ".gz":  # Parquet is read from its end, and gzip can't seek cheaply
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, unpacked)
            file = unpacked
        try:
            batches = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(64)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"{path}, row {number}", row
        except pa.ArrowException as error:
            raise ValueError(f"{path}: not a readable Parquet file ({error}). Export it again.") from None
