"""Measure how a model's attention treats paragraphs. docs/analysis.md is the guide."""

from .comparisons import average, compare, spread
from .depth import compression_depth
from .edits import fake_merge, fake_split
from .estimators import estimate_depth
from .interventions import Intervention
from .pooled import PooledResult, pooled_attention
from .probe import mean_attention
from .records import Result
from .registry import ANALYSES
from .results import DepthResult, EditResult, GapResult, Skipped, SpreadResult
from .storage import CorpusRecord, Results, Run, load_results
from .substitution import SubstitutionResult, substitute
from .suite import SuiteOutput, run_analyses
from .summary import Comparison, Summary, summarize

__all__ = [
    "ANALYSES",
    "Comparison",
    "CorpusRecord",
    "DepthResult",
    "EditResult",
    "GapResult",
    "Intervention",
    "PooledResult",
    "Result",
    "Results",
    "Run",
    "Skipped",
    "SpreadResult",
    "SubstitutionResult",
    "SuiteOutput",
    "Summary",
    "average",
    "compare",
    "compression_depth",
    "estimate_depth",
    "fake_merge",
    "fake_split",
    "load_results",
    "mean_attention",
    "pooled_attention",
    "run_analyses",
    "spread",
    "substitute",
    "summarize",
]
