"""What the sections on loss and recall share: models averaged over seeds, gaps, and an axis of tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator, StrMethodFormatter

from hrope_hf.analysis.benefit.loss_sums import ScoredResult
from hrope_hf.report.blocks import Number
from hrope_hf.report.drawing import MUTED, Place, Style, draw_curve
from hrope_hf.report.findings import Findings
from hrope_hf.report.seeds import by_model, reference_model
from hrope_hf.results.comparisons import average, compare
from hrope_hf.results.estimates import Estimate

Scored = TypeVar("Scored", bound=ScoredResult)


@dataclass(frozen=True)
class Model(Generic[Scored]):
    name: str
    result: Scored
    style: Style


def models_by_corpus(
    findings: Findings, kind: type[Scored], name: str, problems: list[str]
) -> dict[str, list[Model[Scored]]]:
    """The results called `name`, averaged over seeds. Seeds that can't be are added to `problems`."""
    found: dict[str, list[Model[Scored]]] = {}
    for (corpus, model), seeds in by_model(findings, kind, name).items():
        try:
            mean = Model(model, average(seeds), findings.look(model))
        except ValueError as error:
            problems.append(f"The {name} of {model} on {corpus} is left out. {error}")
            continue
        found.setdefault(corpus, []).append(mean)
    return found


def pairs_of(
    findings: Findings, models: Sequence[Model[Scored]]
) -> list[tuple[Model[Scored], Model[Scored]]]:
    """Each model after the one that it is measured against."""
    named = {model.name: model for model in models}
    pairs = ((named[reference_model(findings, list(named), like=model.name)], model) for model in models)
    return [(reference, model) for reference, model in pairs if reference is not model]


def gap(
    a: Model[Scored], b: Model[Scored], narrow: Callable[[Scored], Scored] = lambda whole: whole
) -> Number:
    """a - b, or why they can't be paired."""
    try:
        found = compare(narrow(a.result), narrow(b.result), draws=a.result.draws, seed=a.result.seed)
    except ValueError as error:
        return Number(reason=str(error))
    return Number(found.gap, found.interval, found.reason, spec="+.4f")


def number(estimate: Estimate | None, spec: str = ".3f") -> Number | None:
    return Number(estimate.value, estimate.interval, estimate.reason, spec=spec) if estimate else None


def draw_points(axes: Axes, points: Mapping[Place, Estimate], name: str, **style: object) -> None:
    curve = {x: point.value for x, point in points.items() if point.value is not None}
    draw_curve(axes, curve, {x: point.interval for x, point in points.items()}, name, **style)


def token_axis(axes: Axes, results: Sequence[ScoredResult]) -> None:
    """A doubling scale, with a line at each trained length that the windows pass."""
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.xaxis.set_minor_locator(NullLocator())
    for result in results:
        if result.trained_length and result.trained_length < result.context:
            axes.axvline(result.trained_length, color=MUTED, linestyle=":", label="trained length")
