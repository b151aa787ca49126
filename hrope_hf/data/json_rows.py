"""Rows from JSON and JSON Lines files, streamed, each with its line number."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .decoding import read_pieces
from .documents import MAX_DOCUMENT_CHARACTERS, Notes, too_long
from .records import Row, column_key, text_names

_JSON_SPACE = re.compile(r"[\s\ufeff]*")
_MAX_JSON_VALUE = 6 * MAX_DOCUMENT_CHARACTERS  # an escaped character takes six


def read_json(path: Path, notes: Notes, text_column: str | None) -> Iterator[Row]:
    """Yield the values of a JSON Lines file or the items of a JSON array, whichever the file holds."""
    stream = _JsonStream(path, notes)
    if not stream.peek():
        return
    if stream.peek() != "[":
        place, first = stream.place, stream.value()
        for item in [first] if stream.peek() else _unwrap(first, text_column):
            yield place, item
        while stream.peek():
            yield stream.place, stream.value()
        return
    stream.expect("[")
    while stream.peek() != "]":
        yield stream.place, stream.value()
        if stream.peek() != "]":
            stream.expect(",")
    stream.expect("]")
    if stream.peek():
        raise ValueError(f"{stream.place}: more data after the array's end. Use one array, or JSON Lines.")


def _unwrap(value: Any, text_column: str | None) -> list[Any]:
    """The records in a lone object: itself, or those under one key, as in {"data": [...]}."""
    if isinstance(value, dict) and not any(column_key(key) in text_names(text_column) for key in value):
        lists = [item for item in value.values() if isinstance(item, list) and item]
        if len(lists) == 1 and (isinstance(lists[0][0], dict) or len(value) == 1):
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
