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
    "paragraphs.depth",
    "paragraphs.checks",
    "paragraphs.gaps",
    "paragraphs.edits",
    "paragraphs.shuffle",
    "paragraphs.substitution",
    "paragraphs.statistics",
    "paragraphs.example",
    "paragraphs.heads",
    "paragraphs.pooled",
    "paragraphs.sweeps",
    "losses",
    "spectra.frequencies",
    "paths.curvature",
    "paths.landscapes",
    "paths.deflection",
    "spectra.spectra",
    "spectra.harmonics",
    "record",
)


def section_modules() -> list[ModuleType]:
    return [importlib.import_module(f".sections.{name}", __package__) for name in SECTIONS]


def plotters() -> dict[type, Callable[[Any], Figure]]:
    return {kind: draw for module in section_modules() for kind, draw in getattr(module, "PLOTS", {}).items()}
