"""Measure how a model's attention treats paragraphs. docs/analysis.md is the guide."""

from .comparisons import average, compare, spread
from .depth import compression_depth
from .edits import fake_merge, fake_split
from .estimators import estimate_depth
from .example import ExampleResult, single_example
from .interventions import Intervention
from .paths.bending import curvature
from .paths.boundaries import edit_deflection
from .paths.cues import deflection
from .paths.metric import effective_metric
from .paths.terrain import landscape
from .pooled import PooledResult, pooled_attention
from .probe import mean_attention
from .records import Result
from .registry import ANALYSES
from .results import DepthResult, EditResult, GapResult, Skipped, SpreadResult
from .shuffle import paragraph_shuffle
from .shuffle_results import ShuffleResult, compare_shuffles
from .spectra.attention import spectrum
from .spectra.harmonics import phase_sweep
from .spectra.phases import rotary_phases
from .spectra.silencing import well_by_frequency
from .storage import CorpusRecord, Results, Run, load_results
from .substitution import SubstitutionResult, substitute
from .suite import SuiteOutput, run_analyses
from .summary import Comparison, Summary, summarize
from .text_edits import text_merge, text_split
from .text_statistics import StatisticsResult, corpus_statistics

__all__ = [
    "ANALYSES",
    "Comparison",
    "CorpusRecord",
    "DepthResult",
    "EditResult",
    "ExampleResult",
    "GapResult",
    "Intervention",
    "PooledResult",
    "Result",
    "Results",
    "Run",
    "ShuffleResult",
    "Skipped",
    "SpreadResult",
    "StatisticsResult",
    "SubstitutionResult",
    "SuiteOutput",
    "Summary",
    "average",
    "compare",
    "compare_shuffles",
    "compression_depth",
    "corpus_statistics",
    "curvature",
    "deflection",
    "edit_deflection",
    "effective_metric",
    "estimate_depth",
    "fake_merge",
    "fake_split",
    "landscape",
    "load_results",
    "mean_attention",
    "paragraph_shuffle",
    "phase_sweep",
    "pooled_attention",
    "rotary_phases",
    "run_analyses",
    "single_example",
    "spectrum",
    "spread",
    "substitute",
    "summarize",
    "text_merge",
    "text_split",
    "well_by_frequency",
]
