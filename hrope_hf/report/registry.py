"""The modules of sections/, in the page's order.

Each has `sections(findings) -> list[Section]`, which is empty when its results are absent, and `PLOTS`,
which maps the result types that it presents to a function that draws one of them, for `plot`.
"""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from matplotlib.figure import Figure

SECTIONS = (
    "depth",
    "checks",
    "gaps",
    "edits",
    "shuffle",
    "substitution",
    "statistics",
    "example",
    "heads",
    "pooled",
    "sweeps",
    "losses",
    "frequencies",
    "curvature",
    "landscapes",
    "deflection",
    "spectra",
    "harmonics",
    "record",
)


def section_modules() -> list[ModuleType]:
    return [importlib.import_module(f".sections.{name}", __package__) for name in SECTIONS]


def plotters() -> dict[type, Callable[[Any], Figure]]:
    return {kind: draw for module in section_modules() for kind, draw in getattr(module, "PLOTS", {}).items()}
