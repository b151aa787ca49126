"""Numbers and tables in Markdown."""

from collections.abc import Iterable, Sequence

from hrope_hf.analysis import DepthResult, EditResult, GapResult, ShuffleResult
from hrope_hf.results.estimates import NOT_IDENTIFIABLE, Estimate
from hrope_hf.results.intervals import Interval

GROUP_NAMES = {
    "code": "Code",
    "wikitext2": "WikiText-2",
    "web": "Web",
    "control": "Cross-references",
}
_FIGURES = ("depth", "effect", "gap", "change", "value")


def number(value: float | None, interval: Interval | None = None, spec: str = "+.3f") -> str:
    if value is None:
        return NOT_IDENTIFIABLE

    def show(one: float) -> str:
        # A bound that rounds to zero would hide the side that it lies on.
        text = format(one, spec)
        return (format(one, "+.0e") if one and not text.strip("+-0.") else text).replace("-", "−")

    return show(value) if interval is None else f"{show(value)} [{show(interval[0])}, {show(interval[1])}]"


def estimate(
    result: DepthResult | EditResult | GapResult | ShuffleResult | Estimate, spec: str = "+.3f"
) -> str:
    """A result's main figure and its interval."""
    # A shuffle has a depth too, but its interval belongs to the change.
    name = "change" if hasattr(result, "change") else next(n for n in _FIGURES if hasattr(result, n))
    return number(getattr(result, name), result.interval, spec)


def answer(value: bool | None) -> str:
    return {True: "yes", False: "no", None: NOT_IDENTIFIABLE}[value]


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (columns, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(columns), *lines[1:]])
