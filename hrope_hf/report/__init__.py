"""Figures, tables and the HTML page. docs/architecture.md says how to add a figure or a section."""

from hrope_hf.core.discovery import import_modules

from .display import plot
from .page import write_report
from .registry import register_plot

import_modules(f"{__name__}.sections")

__all__ = ["plot", "register_plot", "write_report"]
