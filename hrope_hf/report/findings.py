"""The results as the sections read them: averaged over seeds, in a fixed order, each model in its colour."""

from functools import cached_property
from typing import TypeVar

from hrope_hf.results.base import Result
from hrope_hf.results.results_file import Results, Run
from hrope_hf.results.summary import Comparison, Summary, summarize

from .drawing import Style, look

Kind = TypeVar("Kind", bound=Result)

# The two depth results of a run, and the paragraph ids that define k in each.
LABELS = {"depth": "own labels", "depth_text": "text's labels"}


class Findings:
    """What every section is given."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.runs = [run for run in results.runs if run.step is None]  # without mid-training checkpoints
        self.corpora = list(dict.fromkeys(run.corpus for run in results.runs))
        self.models = list(dict.fromkeys(run.model for run in results.runs))

    @cached_property
    def summary(self) -> Summary:
        return summarize(self.results)

    def look(self, model: str) -> Style:
        """The colour and marker that `model` has in every figure."""
        return look(self.models.index(model))

    def averaged(self, kind: type[Kind], name: str | None = None) -> list[tuple[str, str, Kind]]:
        """(corpus, model, result) for the depths or effects called `name`, averaged over seeds."""
        return [
            (corpus, model, result)
            for corpus, models in self.summary.averages.items()
            for model, named in models.items()
            for key, result in named.items()
            if isinstance(result, kind) and name in (None, key)
        ]

    def each(self, kind: type[Kind], name: str | None = None) -> list[tuple[Run, Kind]]:
        """(run, result) for every seed's results of a type, or only those called `name`."""
        return [
            (run, result)
            for run in self.runs
            for key, result in run.results.items()
            if isinstance(result, kind) and name in (None, key)
        ]

    def title(self, run: Run) -> str:
        """A run's model, with its corpus and seed where there are several."""
        parts = [run.model]
        if len(self.corpora) > 1:
            parts.append(run.corpus)
        if sum((other.corpus, other.model) == (run.corpus, run.model) for other in self.runs) > 1:
            parts.append(f"seed {run.seed}")
        return ", ".join(parts)

    def top_frequency(self, model: str) -> float | None:
        """The paragraph ladder's top frequency, for a model that is part of a sweep."""
        return self.results.settings.get("sweep", {}).get(model)

    def like_for_like(self, comparisons: list[Comparison]) -> list[Comparison]:
        """Leave out the pairs of a sweep that differ in their frequency as well as in their variant."""
        variants = {run.model: run.variant for run in self.runs}
        return [
            comparison
            for comparison in comparisons
            if variants[comparison.a] == variants.get(comparison.b or "")
            or len({self.top_frequency(model) for model in (comparison.a, comparison.b or "")} - {None}) < 2
        ]
