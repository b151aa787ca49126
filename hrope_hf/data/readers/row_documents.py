"""Rows of any table -> documents."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import PurePosixPath, PureWindowsPath
from typing import TypeAlias

from hrope_hf.core.types import Fields, Record
from hrope_hf.data.documents import STRUCTURE_COLUMNS, Document, Notes, parse_offsets

from .conversation_rows import (
    CONVERSATION_COLUMNS,
    has_answer,
    has_turns,
    is_conversation,
    parse_conversation,
    to_json,
    turn_texts,
)
from .text_columns import column_key, find_text_column, is_paragraphs
from .wikitext import regroup_wikitext, sniff_wikitext

Row: TypeAlias = tuple[str, object]  # its place, and a mapping, a bare string, or None for an empty row

_COLUMN_LOOKAHEAD = 20


def row_documents(
    rows: Iterator[Row], name: str, text_column: str | None, notes: Notes
) -> Iterator[Document]:
    """Make a document of each row. Rows without an id are numbered as `name#0`, `name#1`, ..."""
    is_wikitext, documents = sniff_wikitext(_parse_rows(rows, name, text_column, notes))
    return regroup_wikitext(documents, name) if is_wikitext else documents


def _parse_rows(rows: Iterator[Row], name: str, text_column: str | None, notes: Notes) -> Iterator[Document]:
    head: list[Row] = []
    for place, row in islice(rows, _COLUMN_LOOKAHEAD):  # the first record may happen to lack the text
        head.append((place, row))
        if isinstance(row, str) or (isinstance(row, Mapping) and (text_column or "text") in row):
            break
    records = [(place, row) for place, row in head if isinstance(row, Mapping) and row]
    are_conversations = any(is_conversation(_cells(row), text_column) for _, row in records)
    sample = [] if are_conversations else [row for _, row in records]
    column = find_text_column(sample, text_column, records[0][0] if records else name)
    number = 0
    for place, row in chain(head, rows):
        text: object
        if row is None or isinstance(row, str):
            text, cells = row, {}
        elif isinstance(row, Mapping):
            cells = _cells(row)
            text = row.get(column, cells.get(column_key(column)))
        else:
            raise ValueError(
                f"{place}: a record must be a string or an object with a text field, not {row!r:.60}."
            )
        conversation = None
        # Among conversations, one of the wrong shape is an error, and not an empty record.
        is_misshapen = are_conversations and not text and any(map(cells.get, CONVERSATION_COLUMNS))
        if is_misshapen or is_conversation(cells, text_column):
            conversation = parse_conversation(cells, text_column, place)
            if not has_answer(conversation):
                notes.add("skipped conversations with no answer", place)
                continue
            text = turn_texts(conversation)
        elif text_column is None and has_turns(cells):
            notes.add(f"conversations read as the plain text of their {column!r} column", place)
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
        paragraphs, sentences = (parse_offsets(cells.get(key), text, key, place) for key in STRUCTURE_COLUMNS)
        if conversation and (paragraphs or sentences):
            raise ValueError(
                f"{place}: a conversation's text is the chat template's, so offsets can't point into it. "
                f"Remove {' and '.join(STRUCTURE_COLUMNS)}."
            )
        identity = _own_id(cells.get("id")) or f"{name}#{number}"
        yield Document(
            identity, text, place, paragraphs, sentences, to_json(conversation) if conversation else None
        )
        number += bool(text.strip())  # so that empty rows don't change the ids


def _cells(row: Fields) -> Record:
    return {column_key(key): value for key, value in row.items()}


def _own_id(value: object) -> str:
    name = "" if value is None else str(value).strip()
    # Ids end up in published results, which shouldn't show the folders of the author's machine.
    if name.startswith("/"):
        return PurePosixPath(name).name
    return PureWindowsPath(name).name if name[1:3] in (":\\", ":/") else name
