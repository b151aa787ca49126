"""The rules that turn an interval into a verdict. docs/results.md states them in words."""

from collections.abc import Iterable

from hrope_hf.analysis import DepthResult
from hrope_hf.results.intervals import Interval

REPRODUCED, NOT_REPRODUCED, UNRESOLVED = "reproduced", "not reproduced", "unresolved"


def of_sign(interval: Interval | None, sign: float, figure: float | None = None) -> str:
    """For a claim that an effect has this sign. `figure` is the published size, if it is on our scale."""
    if interval is None:
        return UNRESOLVED
    low, high = interval
    if not low <= 0 <= high:
        return REPRODUCED if low * sign > 0 else NOT_REPRODUCED
    return UNRESOLVED if figure is None or low <= figure <= high else NOT_REPRODUCED


def of_no_effect(interval: Interval | None, margin: Interval) -> str:
    """For a claim that there is no effect. An interval that holds zero shows that only if it is narrow."""
    if interval is None:
        return UNRESOLVED
    low, high = interval
    if not low <= 0 <= high:
        return NOT_REPRODUCED
    return REPRODUCED if margin[0] <= low and high <= margin[1] else UNRESOLVED


def of_compression(depth: DepthResult, figure: float) -> str:
    """A minimum of noisy points is biased downward, so compression needs the band and not the interval."""
    if depth.has_compression:
        return REPRODUCED
    if not depth.band or any(low <= figure for low, _ in depth.band.values()):
        return UNRESOLVED
    return NOT_REPRODUCED


def deciding_point(depth: DepthResult) -> int:
    """The k at which the band is lowest: its upper edge if that shows compression, or else its lower."""
    return min(depth.band, key=lambda k: depth.band[k][1 if depth.has_compression else 0])


def bottom(depth: DepthResult) -> int:
    """The k at which the curve at matched distances is lowest."""
    return min(depth.matched_curve, key=depth.matched_curve.__getitem__)


def of_well(depth: DepthResult, places: range) -> str:
    """For a claim that the curve has a well at one of `places`."""
    if depth.has_well:
        return REPRODUCED if bottom(depth) in places else NOT_REPRODUCED
    # A curve that stops short, or one with an uncertain rebound, may yet hide a well.
    reaches_past = max(depth.matched_curve, default=0) > places[-1]
    return NOT_REPRODUCED if reaches_past and depth.rebound is None else UNRESOLVED


def of_all(verdicts: Iterable[str]) -> str:
    """For a claim that needs all of its parts."""
    found = set(verdicts)
    return next(verdict for verdict in (NOT_REPRODUCED, UNRESOLVED, REPRODUCED) if verdict in found)
