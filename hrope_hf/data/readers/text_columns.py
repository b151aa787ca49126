"""Which column of a table holds the text."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import TypeGuard

from hrope_hf.core.types import Fields
from hrope_hf.data.documents import BYTE_ORDER_MARK, STRUCTURE_COLUMNS

TEXT_COLUMNS = ("text", "content", "body", "document", "article", "code")
PARAGRAPHS = "paragraphs"
_SURE_NAMES = ("text", "content", "body", PARAGRAPHS)
COLUMN_ADVICE = "Name the column with --text-column (text_column= in Python)"
_LABEL_NAME = re.compile(
    r"(.*_)?(label|class|category|categorie|tag|topic|genre|keyword|lang|language|source|split|url|id"
    r"|author|sentiment|type|date|token|word)s?(_(name|text)s?)?"
)
_ONE_WORD = re.compile(r"[\w-]{0,30}|\W")
_REPEATS = 4


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """A column's name without the differences of case and spacing that spreadsheets introduce."""
    return re.sub(r"[\s_-]+", "_", str(name).replace(BYTE_ORDER_MARK, "").strip().casefold())


def text_names(text_column: str | None) -> tuple[str, ...]:
    """The keys under which to look for the text."""
    return (column_key(text_column),) if text_column else TEXT_COLUMNS


def is_paragraphs(value: object) -> TypeGuard[list[str]]:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


def find_text_column(records: list[Fields], text_column: str | None, place: str) -> str:
    """The column named, else "text", else a usual name that holds the most text, else the only text."""
    wanted = text_column or "text"
    cells: dict[str, list[object]] = defaultdict(list)
    for record in records:
        for key, value in record.items():
            cells[key].append(value)
    if not records:
        return wanted
    found = [wanted] if wanted in cells else [key for key in cells if column_key(key) == column_key(wanted)]
    if text_column is None:
        found = found or _candidates(cells)
        if PARAGRAPHS in cells and PARAGRAPHS not in found and all(_is_words(cells[key]) for key in found):
            found.append(PARAGRAPHS)
        if len(found) == 1 and _is_label(found[0], cells[found[0]]):
            raise ValueError(
                f"{place}: {found[0]!r} holds labels or single words, not text, and the columns are "
                f"{list(cells)[:20]}. {COLUMN_ADVICE}."
            )
    if len(found) == 1:
        return found[0]
    if found:
        cause = f"the text could be in {' or '.join(map(repr, found[:10]))}"
    else:
        cause = f"there is no column {wanted!r} among {list(cells)[:20]}"
    raise ValueError(f"{place}: {cause}. {COLUMN_ADVICE}.")


def _candidates(cells: Mapping[str, list[object]]) -> list[str]:
    """The columns that the text could be in, where none is called "text"."""
    sizes = {key: sum(map(len, _strings(values))) for key, values in cells.items()}
    filled = [key for key in cells if sizes[key] and column_key(key) not in ("id", *STRUCTURE_COLUMNS)]
    strings = [key for key in filled if any(isinstance(value, str) for value in cells[key])]
    nested = [key for key in filled if key not in strings and not _is_label(key, cells[key])]
    lists = [key for key in nested if all(is_paragraphs(value) for value in cells[key] if value)]
    unlabelled = [key for key in strings if not _is_label(key, cells[key])]
    if found := [key for key in cells if column_key(key) in TEXT_COLUMNS]:
        # A column called "code" or "article" may well hold a label.
        rivals = strings if all(column_key(key) in _SURE_NAMES for key in found) else strings + nested
    elif found := [key for key in lists if column_key(key) == PARAGRAPHS or not unlabelled]:
        rivals = unlabelled + nested
    else:
        found, rivals = strings + lists, [key for key in nested if key not in lists]
    largest = max((sizes[key] for key in found), default=0)
    return found + [key for key in rivals if sizes[key] > largest]


def _is_label(key: str, values: list[object]) -> bool:
    """Whether a column holds labels, tags or a text's separate words."""
    strings = [text for text in _strings(values) if text.strip()]
    is_words = _is_words(values)
    if column_key(key) in _SURE_NAMES:
        return is_words and any(is_paragraphs(value) and len(value) > 2 for value in values)
    is_repeated = len(strings) >= _REPEATS * len(set(strings)) > 0
    return is_words or is_repeated or bool(_LABEL_NAME.fullmatch(column_key(key)))


def _is_words(values: list[object]) -> bool:
    strings = [text for text in _strings(values) if text.strip()]
    return 2 * sum(bool(_ONE_WORD.fullmatch(text)) for text in strings) > len(strings)


def _strings(values: Iterable[object]) -> Iterator[str]:
    """Every string among the values, at any depth."""
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, Mapping):
            waiting += value.values()
        elif isinstance(value, list | tuple):
            waiting += value
