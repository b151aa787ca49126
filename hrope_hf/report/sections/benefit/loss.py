"""Held-out loss: in all, by position and by role."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hrope_hf.analysis.benefit.loss import LossResult
from hrope_hf.report.blocks import Cell, Chart, Number, Section, Table
from hrope_hf.report.drawing import draw_estimates, label, legend, look, panels, say_missing
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_plot, register_section

from .scored import Model, draw_points, gap, models_by_corpus, number, pairs_of, token_axis

_ROLES = {
    "paragraph_start": "Paragraph's first",
    "sentence_start": "Sentence's first",
    "rest": "Other tokens",
}
_GAPS: dict[str, Callable[[LossResult], LossResult]] = {
    "All tokens": lambda result: result,
    "Bits a byte": LossResult.in_bits,
    _ROLES["paragraph_start"]: lambda result: result.part(role="paragraph_start"),
    _ROLES["sentence_start"]: lambda result: result.part(role="sentence_start"),
    _ROLES["rest"]: lambda result: result.part(role="rest"),
}


def bin_middles(result: LossResult) -> dict[int, float]:
    """Each bin's middle on a logarithmic axis, by its first position."""
    return {start: math.sqrt(start * stop) for start, stop in pairwise(result.edges)}


def _draw_positions(axes: Axes, models: Sequence[Model[LossResult]], title: str) -> None:
    for model in models:
        result = model.result
        middles = bin_middles(result)
        points = {middles[start]: found for start, found in result.by_position.items()}
        draw_points(axes, points, model.name, **model.style)
    if any(model.result.by_position for model in models):
        token_axis(axes, [model.result for model in models])
    else:
        say_missing(axes, models[0].result.reason)
    label(axes, title, "position in the window, tokens", f"loss, {models[0].result.unit}")


def _draw_roles(axes: Axes, models: Sequence[Model[LossResult]], title: str) -> None:
    rows = [
        (f"{words}: {model.name}" if len(models) > 1 else words, found, model.style)
        for role, words in _ROLES.items()
        for model in models
        if (found := number(model.result.by_role.get(role)))
    ]
    draw_estimates(axes, rows)
    label(axes, title, f"loss, {models[0].result.unit}")


@register_plot(LossResult)
def plot_loss(result: LossResult) -> Figure:
    figure, ((left, right),) = panels(1, 2)
    models = [Model("loss", result, look(0))]
    _draw_positions(left, models, "By position")
    bits = "" if result.bits_per_byte is None else f" ({result.bits_per_byte:.3f} bits a byte in all)"
    _draw_roles(right, models, f"By role{bits}")
    legend(figure)
    return figure


def _reaches_past(result: LossResult) -> bool:
    return any(start >= (result.trained_length or math.inf) for start in result.by_position)


def _longest(model: Model[LossResult], long: Sequence[Model[LossResult]]) -> Model[LossResult]:
    return next((other for other in long if other.name == model.name), model)


def _loss_row(result: LossResult, longest: LossResult) -> list[Cell]:
    past = longest.part("past") if _reaches_past(longest) else None
    return [
        Number(result.loss, result.interval, result.reason, spec=".3f"),
        Number(result.bits_per_byte, result.bits_interval, spec=".3f"),
        *(number(result.by_role.get(role)) for role in _ROLES),
        Number(past.loss, past.interval, past.reason, spec=".3f") if past else None,
        result.uncertainty,
    ]


@register_section(3, LossResult)
def sections(findings: Findings) -> list[Section]:
    problems: list[str] = []
    corpora, long = (models_by_corpus(findings, LossResult, name, problems) for name in ("loss", "loss_long"))
    if not corpora:
        return [Section("Held-out loss", problems)] if problems else []
    figure, grid = panels(len(corpora), 2, height=max(3.3, 0.65 * max(map(len, corpora.values()))))
    losses: list[list[Cell]] = []
    gaps: list[list[Cell]] = []
    for (corpus, models), (left, right) in zip(corpora.items(), grid, strict=True):
        longest = {model.name: _longest(model, long.get(corpus, [])) for model in models}
        _draw_positions(left, list(longest.values()), f"{corpus}, by position")
        _draw_roles(right, models, f"{corpus}, by role")
        losses += [[corpus, one.name, *_loss_row(one.result, longest[one.name].result)] for one in models]
        for a, b in pairs_of(findings, models):
            far = longest[a.name], longest[b.name]
            reached = all(_reaches_past(model.result) for model in far)
            past = gap(*far, lambda result: result.part("past")) if reached else None
            gaps.append([corpus, f"{a.name} − {b.name}", *(gap(a, b, part) for part in _GAPS.values()), past])
    legend(figure)
    blocks: list[Table | Chart | str] = [
        Chart(
            "loss by position",
            "Loss by position and by role",
            "Lower is better. Positions are from each model's longest windows, and only long documents reach "
            "the later ones. Bands include how documents differ, so judge a gap by its own interval.",
            figure,
        ),
        Table(
            "loss",
            "Held-out loss",
            "In nats a token, but for bits a byte, the only figure that compares across tokenizers.",
            ["Corpus", "Model", *_GAPS, "Past the trained length", "Interval over"],
            losses,
        ),
    ]
    if gaps:
        reading = "Paired by document. A gap below zero means that the first model predicts better."
        columns = ["Corpus", "Models", *_GAPS, "Past the trained length"]
        blocks.append(Table("loss gaps", "Gaps in loss", reading, columns, gaps))
    return [Section("Held-out loss", [*problems, *blocks])]
