"""Rows of any table -> documents: finding the columns, and regrouping WikiText's lines."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import chain, islice, pairwise
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from .documents import (
    BYTE_ORDER_MARK,
    MAX_DOCUMENT_CHARACTERS,
    STRUCTURE_COLUMNS,
    Document,
    parse_offsets,
    too_long,
)

Row = tuple[str, Any]  # its place, and a mapping, a bare string, or None for an empty row

TEXT_COLUMNS = ("text", "content", "body", "document", "article", "code")
_WIKITEXT_TITLE = re.compile(r" = [^=\s][^\r\n]* =")
_WIKITEXT_LOOKAHEAD = 10
_COLUMN_LOOKAHEAD = 20


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """A column's name without the differences of case and spacing that spreadsheets introduce."""
    return re.sub(r"[\s_-]+", "_", str(name).replace(BYTE_ORDER_MARK, "").strip().casefold())


def text_names(text_column: str | None) -> tuple[str, ...]:
    """The keys under which to look for the text."""
    return (column_key(text_column),) if text_column else TEXT_COLUMNS


def read_records(rows: Iterator[Row], name: str, text_column: str | None) -> Iterator[Document]:
    """Make a document of each row. Rows without an id are numbered as `name#0`, `name#1`, ..."""
    is_wikitext, records = sniff_wikitext(_parse_rows(rows, name, text_column))
    return regroup_wikitext(records, name) if is_wikitext else records


def _parse_rows(rows: Iterator[Row], name: str, text_column: str | None) -> Iterator[Document]:
    head: list[Row] = []
    for place, row in islice(rows, _COLUMN_LOOKAHEAD):  # the first record may happen to lack the text
        head.append((place, row))
        if isinstance(row, str) or (isinstance(row, Mapping) and (text_column or "text") in row):
            break
    number, column = 0, _find_text_column(head, text_column)
    for place, row in chain(head, rows):
        if row is None or isinstance(row, str):
            text, cells = row, {}
        elif isinstance(row, Mapping):
            cells = {column_key(key): value for key, value in row.items()}
            text = row.get(column, cells.get(column_key(column)))
        else:
            raise ValueError(
                f"{place}: a record must be a string or an object with a text field, not {row!r:.60}."
            )
        if text is None:
            text = ""
        if not isinstance(text, str):
            raise ValueError(
                f"{place}: {column!r} holds {text!r:.60}, which is not a string. Write one record per "
                "document, or choose another column with --text-column (text_column= in Python)."
            )
        structure = [parse_offsets(cells.get(key), text, key, place) for key in STRUCTURE_COLUMNS]
        yield Document(_own_id(cells.get("id")) or f"{name}#{number}", text, place, *structure)
        number += bool(text.strip())  # so that empty rows don't change the ids


def _find_text_column(head: list[Row], text_column: str | None) -> str:
    """The column named, else "text", else a usual name that holds the most text, else the only strings."""
    records = [(place, row) for place, row in head if isinstance(row, Mapping) and row]
    wanted = text_column or "text"
    sizes: Counter[str] = Counter()
    for _, row in records:
        sizes.update({key: len(value) if isinstance(value, str) else 0 for key, value in row.items()})
    if not records or wanted in sizes:
        return wanted
    found = [key for key in sizes if column_key(key) == column_key(wanted)]
    if not found and text_column is None:
        strings = [key for key in sizes if sizes[key] and column_key(key) not in ("id", *STRUCTURE_COLUMNS)]
        found = [key for key in sizes if column_key(key) in TEXT_COLUMNS] or strings
        # A column called "code" or "article" may well hold a label.
        found += [key for key in strings if sizes[key] > max(sizes[other] for other in found)]
    if len(found) == 1:
        return found[0]
    if found:
        cause = f"the text could be in {' or '.join(map(repr, found[:10]))}"
    else:
        cause = f"there is no column {wanted!r} among {list(sizes)[:20]}"
    raise ValueError(
        f"{records[0][0]}: {cause}. Name the column with --text-column (text_column= in Python)."
    )


def _own_id(value: Any) -> str:
    name = "" if value is None else str(value).strip()
    # Ids end up in published results, which shouldn't show the folders of the author's machine.
    if name.startswith("/"):
        return PurePosixPath(name).name
    return PureWindowsPath(name).name if name[1:3] in (":\\", ":/") else name


def sniff_wikitext(lines: Iterator[Document]) -> tuple[bool, Iterator[Document]]:
    """Whether the first visible line is a WikiText title, and all of the lines again."""
    head = []
    for line in lines:
        head.append(line)
        if line.text.strip() or len(head) == _WIKITEXT_LOOKAHEAD:
            break
    found = bool(head) and _is_title(head[-1].text) and head[-1].paragraph_starts is None
    return found, chain(head, lines)


def regroup_wikitext(lines: Iterable[Document], name: str) -> Iterator[Document]:
    """Make an article of each title and the lines under it, and a paragraph of each line.

    Formulas and table legends can look like titles, but a real one has a blank line on both sides. In a
    copy whose blank lines were filtered out, as seen after its first title, the look alone has to do.
    """
    paragraphs: list[str] = []
    number, size, place = 0, 0, ""
    after_blank = has_blanks = True
    for line, following in pairwise(chain(lines, [Document("", "", "")])):
        text, before_blank = line.text.strip(), not following.text.strip()
        if text and not paragraphs:
            has_blanks, place = before_blank, line.place
        elif _is_title(line.text) and ((after_blank and before_blank) or not has_blanks):
            yield Document(f"{name}#{number}", "\n\n".join(paragraphs), place)
            paragraphs, number, size, place = [], number + 1, 0, line.place
        if text:
            paragraphs.append(text)
            size += len(text)
            if size > MAX_DOCUMENT_CHARACTERS:
                raise too_long(place)
        after_blank = not text
    yield Document(f"{name}#{number}", "\n\n".join(paragraphs), place)


def _is_title(line: str) -> bool:
    return _WIKITEXT_TITLE.fullmatch(line.rstrip()) is not None
