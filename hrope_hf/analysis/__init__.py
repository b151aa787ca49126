"""Measure how a model's attention treats paragraphs. docs/analysis.md is the guide."""

from .records import Result
from .results import DepthResult, EditResult, GapResult, Skipped, SpreadResult
from .storage import CorpusRecord, Results, Run, load_results

__all__ = [
    "CorpusRecord",
    "DepthResult",
    "EditResult",
    "GapResult",
    "Result",
    "Results",
    "Run",
    "Skipped",
    "SpreadResult",
    "load_results",
]
