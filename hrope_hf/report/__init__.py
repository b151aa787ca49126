"""Figures, tables and the HTML page. docs/study.md says how to add a section."""

from .display import plot
from .page import write_report

__all__ = ["plot", "write_report"]
