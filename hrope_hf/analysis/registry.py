"""The table of named analyses."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Analysis:
    """Where a named analysis lives, and what it needs of the model.

    `function(subject, **options)` takes a `loading.Subject` and returns `{result name: Result}`. It raises
    `loading.NotApplicable` for a model that it can't measure. `needs` is "backbone" (a causal model, with or
    without its head), "head" (a causal model that gives a loss) or "encoder" (any model, causal or not).
    """

    module: str
    function: str
    help: str
    needs: Literal["backbone", "head", "encoder"] = "backbone"

    def load(self) -> Callable[..., dict[str, Any]]:
        return getattr(importlib.import_module(f".{self.module}", __package__), self.function)


ANALYSES: dict[str, Analysis] = {
    "depth": Analysis(
        "paragraphs.depth", "run_depth", "the compression curve, on the model's labels and the text's"
    ),
    "merge": Analysis("paragraphs.edits", "run_merge", "attention under a fake merge of two paragraphs"),
    "split": Analysis("paragraphs.edits", "run_split", "attention under a fake split of a paragraph"),
    "pooled": Analysis("paragraphs.pooled", "run_pooled", "attention pooled by paragraph"),
    "text_merge": Analysis(
        "paragraphs.text_edits", "run_text_merge", "attention when a separator becomes a space"
    ),
    "text_split": Analysis(
        "paragraphs.text_edits", "run_text_split", "attention when a space becomes a separator"
    ),
    "shuffle": Analysis("paragraphs.shuffle", "run_shuffle", "the change in depth under shuffled paragraphs"),
    "corpus_statistics": Analysis(
        "paragraphs.corpus_statistics", "run_corpus_statistics", "eight statistics of the text"
    ),
    "example": Analysis(
        "paragraphs.example", "run_example", "one text's attention before and after a relabelling"
    ),
    "substitute": Analysis(
        "paragraphs.substitution", "run_substitute", "loss under other paragraph ids", "head"
    ),
    "curvature": Analysis(
        "paths.curvature", "run_curvature", "how tokens' paths through the layers bend", "encoder"
    ),
    "landscape": Analysis("paths.landscape", "run_landscape", "one paragraph's turning angles", "encoder"),
    "metric": Analysis("paths.metric", "run_metric", "each head's effective metric", "encoder"),
    "deflection": Analysis(
        "paths.deflection", "run_deflection", "how a cue moves an ambiguous word", "encoder"
    ),
    "edit_deflection": Analysis(
        "paths.edit_deflection", "run_edit_deflection", "how a fake edit moves paths"
    ),
    "spectrum": Analysis("spectra.spectrum", "run_spectrum", "each head's attention spectrum", "encoder"),
    "phases": Analysis("spectra.phases", "run_phases", "logits by rotary pair, and alignment", "encoder"),
    "harmonics": Analysis("spectra.harmonics", "run_harmonics", "harmonics under a phase sweep", "encoder"),
    "frequencies": Analysis("spectra.frequencies", "run_frequencies", "each paragraph pair's part in U(k)"),
}


def import_analyses() -> None:
    """Import every analysis, so that its result types are known."""
    for analysis in ANALYSES.values():
        analysis.load()
