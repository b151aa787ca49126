"""Rows of any table -> documents."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import PurePosixPath, PureWindowsPath
from typing import TypeAlias

from hrope_hf.data.documents import STRUCTURE_COLUMNS, Document, parse_offsets

from .text_columns import column_key, find_text_column, is_paragraphs
from .wikitext import regroup_wikitext, sniff_wikitext

Row: TypeAlias = tuple[str, object]  # its place, and a mapping, a bare string, or None for an empty row

_COLUMN_LOOKAHEAD = 20


def row_documents(rows: Iterator[Row], name: str, text_column: str | None) -> Iterator[Document]:
    """Make a document of each row. Rows without an id are numbered as `name#0`, `name#1`, ..."""
    is_wikitext, documents = sniff_wikitext(_parse_rows(rows, name, text_column))
    return regroup_wikitext(documents, name) if is_wikitext else documents


def _parse_rows(rows: Iterator[Row], name: str, text_column: str | None) -> Iterator[Document]:
    head: list[Row] = []
    for place, row in islice(rows, _COLUMN_LOOKAHEAD):  # the first record may happen to lack the text
        head.append((place, row))
        if isinstance(row, str) or (isinstance(row, Mapping) and (text_column or "text") in row):
            break
    records = [(place, row) for place, row in head if isinstance(row, Mapping) and row]
    column = find_text_column([row for _, row in records], text_column, records[0][0] if records else name)
    number = 0
    for place, row in chain(head, rows):
        text: object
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
        elif is_paragraphs(text):
            text = "\n\n".join(text)
        if not isinstance(text, str):
            raise ValueError(
                f"{place}: {column!r} holds {text!r:.60}, which is not a string or a list of them. "
                "Write one record per document, or choose another column with --text-column "
                "(text_column= in Python)."
            )
        structure = [parse_offsets(cells.get(key), text, key, place) for key in STRUCTURE_COLUMNS]
        yield Document(_own_id(cells.get("id")) or f"{name}#{number}", text, place, *structure)
        number += bool(text.strip())  # so that empty rows don't change the ids


def _own_id(value: object) -> str:
    name = "" if value is None else str(value).strip()
    # Ids end up in published results, which shouldn't show the folders of the author's machine.
    if name.startswith("/"):
        return PurePosixPath(name).name
    return PureWindowsPath(name).name if name[1:3] in (":\\", ":/") else name
