"""The base of every result, and its passage to and from strict JSON."""

import dataclasses
import math
import os
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from hrope_hf.analysis.registry import import_analyses

Interval = tuple[float, float]
NOT_IDENTIFIABLE = "not identifiable"

_KINDS: dict[str, type["Result"]] = {}


class Result:
    """A typed result. Subclass it as `@dataclass(frozen=True, kw_only=True, eq=False, repr=False)`.

    Give the subclass a unique `kind` and a `describe`. Fields may be JSON scalars, NumPy arrays, other
    dataclasses, and tuples, lists or dicts of these; their annotations drive `from_dict`. A figure that the
    data can't support is `None`, with a reason in another field. NaN is refused.
    """

    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            _KINDS[cls.kind] = cls

    def describe(self) -> str:
        """The main figures, in one line."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """Everything in the result, per-document sums included, as strict JSON data."""
        return encode(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. `Result.from_dict` finds the right subclass by itself."""
        return decode(cls, data)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.describe()})"

    def _repr_html_(self) -> str:
        return show_in_notebook(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.to_dict() == other.to_dict()


def show_in_notebook(result: Any) -> str:
    """Only report/ draws. It imports this package, so it is imported here, when a notebook first asks."""
    from hrope_hf.report.display import notebook_html

    return notebook_html(result)


def describe_estimate(value: float | None, interval: Interval | None, reason: str | None = None) -> str:
    """A figure with its interval, or why there is none."""
    if value is None:
        return f"{NOT_IDENTIFIABLE}: {reason}" if reason else NOT_IDENTIFIABLE
    if interval is None:
        return f"{value:+.3f}"
    return f"{value:+.3f} [{interval[0]:+.3f}, {interval[1]:+.3f}]"


def _inline_array(array: np.ndarray) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": list(array.shape), "values": array.ravel().tolist()}


def _read_inline_array(data: Mapping[str, Any]) -> np.ndarray:
    return np.array(data["values"], dtype=data["dtype"]).reshape(data["shape"])


def encode(value: Any, store: Callable[[np.ndarray], Any] = _inline_array) -> Any:
    """Turn `value` into JSON data. `store` gives the data that stands for an array."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.ndarray):
        if not np.isfinite(value).all():
            raise ValueError("A result holds an array with NaN or infinity. Use None and a reason instead.")
        return store(value)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return encode({"kind": value.kind, **fields} if isinstance(value, Result) else fields, store)
    if isinstance(value, Mapping):
        return {str(key): encode(item, store) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item, store) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"A result holds {value}, which JSON lacks. Use None and a reason instead.")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(f"A {type(value).__name__} can't be saved in a result. Use plain numbers and strings.")


def decode(hint: Any, data: Any, fetch: Callable[[Any], np.ndarray] = _read_inline_array) -> Any:
    """Rebuild a value of the type `hint` from what `encode` gave. `fetch` undoes `store`."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if data is None:
        return None
    if origin in (types.UnionType, typing.Union):
        options = [option for option in arguments if option is not types.NoneType]
        return decode(options[0], data, fetch) if len(options) == 1 else data
    if hint is np.ndarray:
        return fetch(data)
    if origin is dict:
        key_type = int if arguments[0] is int else str
        return {key_type(key): decode(arguments[1], item, fetch) for key, item in data.items()}
    if origin is tuple and Ellipsis not in arguments:
        return tuple(decode(part, item, fetch) for part, item in zip(arguments, data, strict=True))
    if origin in (list, tuple):
        return origin(decode(arguments[0], item, fetch) for item in data)
    if origin is None and isinstance(hint, type) and issubclass(hint, Result):
        hint = _result_type(data.get("kind"), hint)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        hints = typing.get_type_hints(hint)
        names = [field.name for field in dataclasses.fields(hint) if field.name in data]
        return hint(**{name: decode(hints[name], data[name], fetch) for name in names})
    return data


def _result_type(kind: str, expected: type[Result]) -> type[Result]:
    if kind not in _KINDS:
        import_analyses()
    if kind not in _KINDS:
        raise ValueError(f"This version has no result of kind {kind!r}. Upgrade hrope_hf to read it.")
    if not issubclass(_KINDS[kind], expected):
        raise ValueError(f"This is a {_KINDS[kind].__name__}. Load it with Result.from_dict.")
    return _KINDS[kind]
