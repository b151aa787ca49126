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
    "depth": Analysis("depth", "run_depth", "the compression curve, on the model's labels and the text's"),
    "merge": Analysis("edits", "run_merge", "attention under a fake merge of two paragraphs"),
    "split": Analysis("edits", "run_split", "attention under a fake split of a paragraph"),
    "pooled": Analysis("pooled", "run_pooled", "attention pooled by paragraph"),
    "substitute": Analysis("substitution", "run_substitute", "loss under other paragraph ids", "head"),
}


def import_analyses() -> None:
    """Import every analysis, so that its result types are known."""
    for analysis in ANALYSES.values():
        analysis.load()
