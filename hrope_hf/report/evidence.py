"""One hRoPE model's results, set against its baseline and its control."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import cast

from hrope_hf.analysis import DepthResult, GapResult, LossResult, Run, Skipped, compare
from hrope_hf.analysis.benefit.loss import Positions
from hrope_hf.results.origins import training_conditions
from hrope_hf.results.seeds import Measured

from .findings import Findings

# The training settings in which two models may differ and still be compared.
_OF_THE_ARM = ("variant", "paragraph_source", "save_steps")
# And those that mean nothing to a model with no paragraph channel.
_OF_THE_CHANNEL = ("indexing", "paragraph_top_frequency", "ramp")


class Missing(ValueError):
    """Why a question can't be answered from these results, with what would answer it."""


@dataclass(frozen=True)
class Evidence:
    findings: Findings
    corpus: str
    model: str

    def runs(self, model: str | None) -> list[Run]:
        return [run for run in self.findings.runs if (run.corpus, run.model) == (self.corpus, model)]

    @property
    def control_variant(self) -> str:
        return (self.findings.variant(self.model) or "").replace("hrope_", "rand_")

    def other(self, variant: str) -> str:
        """The model of that variant which was trained as this one was."""
        findings = self.findings
        models = [one for one in findings.models if self.runs(one) and findings.variant(one) == variant]
        models = [one for one in models if not findings.unlike(self.model, one)]
        if not models:
            raise Missing(
                f"There is no {variant} model to compare with. A study trains one with --variants {variant}."
            )
        differences = {one: self._differences(one) for one in models}
        # Of equals, one with the same seeds shares this model's first weights and its order of data.
        closest = min(
            models, key=lambda one: (len(differences[one]), self._seeds(one) != self._seeds(self.model))
        )
        if differences[closest]:
            raise Missing(
                f"{closest} was trained with another {differences[closest][0]}, so a gap would not be "
                "the encoding's."
            )
        return closest

    def seeds(self, model: str, name: str, kind: type[Measured], analysis: str) -> list[Measured]:
        found = [run.results.get(name) for run in self.runs(model)]
        if reasons := [result.reason for result in found if isinstance(result, Skipped)]:
            raise Missing(reasons[0])
        if not all(isinstance(result, kind) for result in found):
            raise Missing(f"It wasn't measured on {model}. Add it with --analyses {analysis}.")
        return cast(list[Measured], found)

    def losses(self, model: str, positions: Positions | None = None) -> list[LossResult]:
        """Each seed's loss on windows of the trained length, or on a part of longer ones."""
        if positions is None:
            return self.seeds(model, "loss", LossResult, "loss")
        return [seed.part(positions) for seed in self.seeds(model, "loss_long", LossResult, "loss")]

    def depths(self, model: str) -> list[DepthResult]:
        return self.seeds(model, "depth_text", DepthResult, "depth")

    def gap(self, variant: str, seeds_of: Callable[[str], Sequence[LossResult | DepthResult]]) -> GapResult:
        """This model's figure minus that of its counterpart of another variant."""
        own = seeds_of(self.model)
        gap = compare(own, seeds_of(self.other(variant)), draws=own[0].draws, seed=own[0].seed)
        if gap.interval is None:
            raise Missing(f"It can't be told: {gap.reason}")
        return gap

    def held_out_curve(self, model: str) -> dict[int, float]:
        """The loss on one held-out sample through training, as the mean of the seeds."""
        losses: dict[int, list[float]] = {}
        for run in self.runs(model):
            for point in (run.training or {}).get("held_out_history", ()):
                if point["loss"] is not None:
                    losses.setdefault(point["step"], []).append(point["loss"])
        return {step: fmean(values) for step, values in sorted(losses.items())}

    def _seeds(self, model: str) -> set[int | None]:
        return {(run.training or {}).get("settings", {}).get("seed") for run in self.runs(model)}

    def _differences(self, model: str) -> list[str]:
        """The conditions in which that model's training differed from this one's."""
        own, other = (training_conditions(self.runs(one)[0].training) for one in (self.model, model))
        for conditions in (own, other):
            conditions["indexing"] = conditions.get("indexing") or "running"
        free = _OF_THE_ARM + (() if self.findings.has_channel(model) else _OF_THE_CHANNEL)
        return [
            name for name in other if own.get(name, other[name]) != other[name] and not name.startswith(free)
        ]
