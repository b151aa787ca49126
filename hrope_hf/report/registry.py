"""The figure of each type of result, and the sections of the page. The modules of sections/ fill these."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from matplotlib.figure import Figure

from hrope_hf.results.base import Result

from .blocks import Section
from .findings import Findings

Plot = TypeVar("Plot", bound=Callable[..., Figure])
# Gives no section when its results are absent.
MakeSections = Callable[[Findings], list[Section]]


@dataclass(frozen=True, order=True)
class _Entry:
    place: int
    make: MakeSections = field(compare=False)
    presents: tuple[type[Result], ...] = field(compare=False)


PLOTS: dict[type[Result], Callable[..., Figure]] = {}
SECTIONS: list[_Entry] = []


def register_plot(kind: type[Result]) -> Callable[[Plot], Plot]:
    """Make `function(result)` the figure of a type of result, for `plot`, notebooks and the report."""

    def register(draw: Plot) -> Plot:
        PLOTS[kind] = draw
        return draw

    return register


def register_section(place: int, *presents: type[Result]) -> Callable[[MakeSections], MakeSections]:
    """Put `function(findings)` on the page, where lower places come first.

    A type of result that no section `presents` is shown by its figure and its `describe()`.
    """

    def register(make: MakeSections) -> MakeSections:
        bisect.insort(SECTIONS, _Entry(place, make, presents))
        return make

    return register
