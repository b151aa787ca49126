"""Rows from JSON, CSV and Parquet files, streamed, each with its place in the file."""

import csv
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .decoding import open_bytes, read_lines, read_pieces
from .documents import MAX_DOCUMENT_CHARACTERS, Notes, too_long
from .records import TEXT_COLUMNS, Row, column_key

_DELIMITERS = (",", ";", "\t", "|")
_NO_DELIMITER = "\x1f"
_HEADER_SEARCH_LINES = 30
_JSON_SPACE = re.compile(r"[\s\ufeff]*")
_MAX_JSON_VALUE = 6 * MAX_DOCUMENT_CHARACTERS  # an escaped character takes six


def read_json(path: Path, notes: Notes, *, lines: bool) -> Iterator[Row]:
    """Yield the values of a JSON Lines file, or the items of a JSON array."""
    stream = _JsonStream(path, notes)
    if lines or stream.peek() != "[":
        while stream.peek():
            place, value = stream.place, stream.value()
            for item in [value] if lines or stream.peek() else _unwrap(value):
                yield place, item
        return
    stream.expect("[")
    while stream.peek() != "]":
        yield stream.place, stream.value()
        if stream.peek() != "]":
            stream.expect(",")
    stream.expect("]")
    if stream.peek():
        raise ValueError(f"{stream.place}: more data after the array's end. Use one array, or JSON Lines.")


def _unwrap(value: Any) -> list[Any]:
    """The records in a lone object: itself, or those under one key, as in {"data": [...]}."""
    if isinstance(value, dict) and not any(column_key(key) in TEXT_COLUMNS for key in value):
        lists = [item for item in value.values() if isinstance(item, list) and item]
        if len(lists) == 1 and isinstance(lists[0][0], dict | str):
            return lists[0]
    return [value]


class _JsonStream:
    """Decodes one value at a time, so that a large array is never in memory whole."""

    def __init__(self, path: Path, notes: Notes) -> None:
        self._path, self._pieces = path, read_pieces(path, notes)
        self._buffer, self._position, self._line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next visible character, or "" at the end."""
        while True:
            space = _JSON_SPACE.match(self._buffer, self._position)
            assert space is not None
            self._advance(space.end())
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def expect(self, character: str) -> None:
        if self.peek() != character:
            raise ValueError(f"{self.place}: invalid JSON, expected {character!r}. Is the file cut short?")
        self._position += 1

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._buffer, self._position)
            except RecursionError:
                raise ValueError(f"{self.place}: the JSON is nested too deeply to be a record.") from None
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so more text can mend only an error in the buffer's last line.
                if self._buffer.find("\n", error.pos) >= 0 or not self._read_more():
                    raise ValueError(
                        f"{self.place}: the record that starts here is not valid JSON "
                        f"({error.msg.removesuffix(' at')}). Mend or remove it."
                    ) from None
            else:
                self._advance(end)
                return value

    def _advance(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._position, end)
        self._position = end

    def _read_more(self) -> bool:
        """At least double what is waiting, which keeps the retries linear."""
        waiting = self._buffer[self._position :]
        if len(waiting) > _MAX_JSON_VALUE:
            raise too_long(self.place)
        pieces, size = [], 0
        for piece in self._pieces:
            pieces.append(piece.replace("\r\n", "\n").replace("\r", "\n"))
            size += len(piece)
            if size > len(waiting):
                break
        self._buffer, self._position = waiting + "".join(pieces), 0
        return bool(pieces)


def read_csv(path: Path, notes: Notes, text_column: str | None) -> Iterator[Row]:
    """Yield the rows under the header, which is the first line that names the text column."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARACTERS))
    header_line, delimiter, header = _find_header(path, text_column)
    lines = read_lines(path, notes)
    for number, line in enumerate(islice(lines, header_line), 1):
        if number < header_line and line.strip():
            notes.add("skipped lines above the header", f"{path.name}, line {number}")
    quoted = delimiter != "\t" or _is_quoted_tsv(path, header_line)
    reader = csv.reader(
        lines, delimiter=delimiter, strict=True, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    )
    while True:
        place = f"{path}, line {header_line + reader.line_num + 1}"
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
        elif [cell.strip() for cell in cells[: len(header)]] == header and len(header) > 1:
            notes.add("skipped repeats of the header", place)
        elif len(cells) < len(header) or "".join(cells[len(header) :]).strip():
            raise ValueError(
                f"{place}: {len(cells)} cells, but the header on line {header_line} has {len(header)}. Put "
                f"quotes around text that holds {delimiter!r} or a line end, or remove the row."
            )
        else:
            yield place, dict(zip(header, cells, strict=False))


def _find_header(path: Path, text_column: str | None) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter and the column names."""
    wanted = (column_key(text_column),) if text_column else TEXT_COLUMNS
    head = list(islice(read_lines(path, Notes()), _HEADER_SEARCH_LINES))
    for number, line in enumerate(head, 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            matches = [name for name in names if column_key(name) in wanted]
            if len(matches) > len(set(matches)):
                raise ValueError(f"{path}, line {number}: two columns are named {matches[0]!r}. Rename one.")
            if matches and len(names) == 1:
                return number, _NO_DELIMITER, names  # spreadsheets don't always quote a lone column's commas
            if matches:
                while not names[-1]:
                    names.pop()
                return number, delimiter, names
    first = next((line.strip() for line in head if line.strip()), None)
    if first is None:
        return len(head), ",", []
    raise ValueError(
        f"{path}, line 1: no header with a column named {' or '.join(map(repr, wanted))}; the file starts "
        f"with {first!r:.100}. Name the column with --text-column (text_column= in Python), or add a header."
    )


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
