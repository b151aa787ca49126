"""What a section of the report is made of. Blocks hold plain text and numbers; the page escapes them."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from matplotlib.figure import Figure

from hrope_hf.results.estimates import NOT_IDENTIFIABLE, Estimate

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


@dataclass(frozen=True)
class Number(Estimate):
    """An estimate as a table cell. `spec` is its format, and `reason` may be any remark."""

    spec: str = "+.3f"

    @property
    def text(self) -> str:
        return NOT_IDENTIFIABLE if self.value is None else self._format(self.value)

    @property
    def bounds(self) -> str:
        if self.value is None or self.interval is None:
            return ""
        return f"[{self._format(self.interval[0])}, {self._format(self.interval[1])}]"

    def _format(self, number: float) -> str:
        text = format(number, self.spec)
        # Exactly zero is a finding of its own, so a small figure must not round to it.
        return format(number, "+.0e") if number and not text.strip("+-0.,") else text


@dataclass(frozen=True)
class Verdict:
    """A table cell: yes, no, or not identifiable, with the reason for it."""

    value: bool | None
    reason: str | None = None

    @property
    def text(self) -> str:
        return {True: "yes", False: "no", None: NOT_IDENTIFIABLE}[self.value]


Cell = str | int | float | Number | Verdict | None


@dataclass(frozen=True)
class Table:
    """Shown on the page, and saved as tables/<name>.csv. `reading` says how to read it."""

    block: ClassVar[str] = "table"

    name: str
    title: str
    reading: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    folded: bool = False  # for a long table, which then opens on a click

    def to_csv(self) -> str:
        """Full precision, with an interval's ends and a cell's note in columns of their own."""
        columns: list[tuple[str, Sequence[object]]] = []
        for index, name in enumerate(self.columns):
            cells = [row[index] for row in self.rows]
            columns.append((name, [_csv_value(cell) for cell in cells]))
            intervals = [getattr(cell, "interval", None) for cell in cells]
            if any(intervals):
                columns.append((f"{name} low", [bounds[0] if bounds else None for bounds in intervals]))
                columns.append((f"{name} high", [bounds[1] if bounds else None for bounds in intervals]))
            notes = [_csv_note(cell) for cell in cells]
            if any(notes):
                columns.append((f"{name} note", notes))
        text = io.StringIO()
        rows = zip(*([name, *values] for name, values in columns), strict=True)
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_defuse, row) for row in rows)
        return text.getvalue()


@dataclass(frozen=True)
class Chart:
    """Shown on the page, and saved as figures/<name>.png and .svg."""

    block: ClassVar[str] = "chart"

    name: str
    title: str
    reading: str
    figure: Figure


@dataclass(frozen=True)
class Section:
    """A heading and its blocks. A string is a paragraph; a `markupsafe.Markup` is included as it is."""

    title: str
    blocks: Sequence[Table | Chart | str]


def _csv_value(cell: Cell) -> object:
    if isinstance(cell, Verdict):
        return None if cell.value is None else cell.text
    return cell.value if isinstance(cell, Number) else cell


def _csv_note(cell: Cell) -> str | None:
    if not isinstance(cell, Number | Verdict):
        return None
    if cell.value is not None:
        return cell.reason
    return f"{NOT_IDENTIFIABLE}: {cell.reason}" if cell.reason else NOT_IDENTIFIABLE


def _defuse(value: object) -> object:
    """A spreadsheet runs text that looks like a formula, even in quotes, unless an apostrophe leads it."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value
