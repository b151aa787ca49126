"""Recall of repeated words, by distance."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from hrope_hf.analysis.benefit.recall import RecallResult
from hrope_hf.report.blocks import Cell, Chart, Section, Table
from hrope_hf.report.drawing import MUTED, flow, label, legend, look
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_plot, register_section

from .scored import Model, draw_points, gap, models_by_corpus, number, pairs_of, token_axis


def _draw(corpora: Mapping[str, Sequence[Model[RecallResult]]]) -> Figure:
    figure, panels = flow(len(corpora), width=6 if len(corpora) == 1 else 4.8)
    for (title, models), axes in zip(corpora.items(), panels, strict=True):
        for model in models:
            draw_points(axes, model.result.by_distance, model.name, **model.style)
            faint = {**model.style, "linestyle": "--", "linewidth": 1, "markerfacecolor": "white"}
            draw_points(axes, model.result.baseline, "", **faint)
        axes.plot([], [], color=MUTED, linestyle="--", linewidth=1, label="first occurrence")
        token_axis(axes, [model.result for model in models])
        axes.set_ylim(bottom=0)
        label(axes, title, "distance to the repeat, tokens", "loss, nats a token")
    legend(figure)
    return figure


@register_plot(RecallResult)
def plot_recall(result: RecallResult) -> Figure:
    return _draw({"Recall of random words": [Model("repeat", result, look(0))]})


@register_section(6, RecallResult)
def sections(findings: Findings) -> list[Section]:
    problems: list[str] = []
    corpora = models_by_corpus(findings, RecallResult, "recall", problems)
    if not corpora:
        return [Section("Recall", problems)] if problems else []
    rows: list[list[Cell]] = [
        [
            corpus,
            model.name,
            at,
            number(found),
            number(model.result.baseline[at]),
            number(model.result.saved[at]),
        ]
        for corpus, models in corpora.items()
        for model in models
        for at, found in model.result.by_distance.items()
    ]
    gaps: list[list[Cell]] = [
        [corpus, f"{a.name} − {b.name}", gap(a, b)]
        for corpus, models in corpora.items()
        for a, b in pairs_of(findings, models)
    ]
    blocks: list[Table | Chart | str] = [
        Chart(
            "recall",
            "Loss on a repeat, by distance",
            "Random words stand twice in real text. Where a solid line meets its dashed one, the model gains "
            "nothing from having read them.",
            _draw(corpora),
        ),
        Table(
            "recall",
            "Recall by distance",
            "In nats a token. Saved is the first occurrence's loss less the repeat's.",
            ["Corpus", "Model", "Distance", "Repeat", "First occurrence", "Saved"],
            rows,
            folded=True,
        ),
    ]
    if gaps:
        reading = "Over all distances, paired by document. Below zero, the first model's loss is the lower."
        blocks.append(Table("recall gaps", "Gaps in recall", reading, ["Corpus", "Models", "Repeat"], gaps))
    return [Section("Recall", [*problems, *blocks])]
