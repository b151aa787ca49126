"""Any result as a tidy table, with one number in each row."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np
import pandas as pd

from .estimates import Estimate
from .intervals import Interval

Key = tuple[object, ...]
# Results keep these for `compare`. They are no findings.
_WORKING_DATA = ("sums", "samples", "origins", "noise")


def tidy(result: object, intervals: Mapping[str, str]) -> pd.DataFrame:
    """`intervals` names, for a field, the one that holds its interval or band."""
    rows = [
        {
            "figure": figure,
            **{f"key{place + 1}": part for place, part in enumerate(key)},
            "value": found.value,
            "low": low,
            "high": high,
            "reason": found.reason,
        }
        for figure, key, found in _fields("", (), result, intervals)
        for low, high in [found.interval or (None, None)]
    ]
    keys = sorted({name for row in rows for name in row if name.startswith("key")})
    frame = pd.DataFrame(rows, columns=["figure", *keys, "value", "low", "high", "reason"], dtype=object)
    return frame.astype({"figure": "str", "value": float, "low": float, "high": float})


def _fields(
    prefix: str, key: Key, record: object, intervals: Mapping[str, str]
) -> Iterator[tuple[str, Key, Estimate]]:
    for field in dataclasses.fields(cast(type, record)):
        name, value = field.name, getattr(record, field.name)
        if name in intervals.values() or name.endswith(_WORKING_DATA):
            continue
        bounds = getattr(record, intervals[name]) if name in intervals else None
        if isinstance(bounds, Mapping) and not isinstance(value, Mapping):
            bounds = bounds.get(name)  # one mapping holds several fields' intervals
        if value is None and name in intervals:
            reason = getattr(record, name.partition("_")[0] + "_reason", None) or getattr(
                record, "reason", None
            )
            yield prefix + name, key, Estimate(reason=reason)
        elif value is not None:
            yield from _numbers(prefix + name, key, value, bounds)


def _numbers(
    figure: str, key: Key, value: object, bounds: object = None
) -> Iterator[tuple[str, Key, Estimate]]:
    if isinstance(value, Estimate):
        yield figure, key, value
    elif value is None or isinstance(value, int | float | np.number | np.bool_):
        yield figure, key, Estimate(None if value is None else float(value), cast(Interval | None, bounds))
    elif dataclasses.is_dataclass(value):
        yield from _fields(f"{figure}.", key, value, getattr(value, "interval_fields", {}))
    elif isinstance(value, Mapping | list | tuple | np.ndarray):
        for part, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _numbers(
                figure, (*key, part), item, bounds.get(part) if isinstance(bounds, Mapping) else None
            )
