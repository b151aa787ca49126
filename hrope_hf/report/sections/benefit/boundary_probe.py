"""Linear probes for paragraphs, by layer."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from hrope_hf.analysis.benefit.boundary_probe import BoundaryResult, ProbeScores
from hrope_hf.report.blocks import Cell, Chart, Section, Table
from hrope_hf.report.drawing import MUTED, Style, label, legend, look, panels, whole_ticks
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_plot, register_section

from .scored import draw_points, number


def _tasks(result: BoundaryResult) -> dict[str, ProbeScores]:
    return {"Same paragraph, accuracy": result.same_paragraph, "Place in the paragraph, R²": result.place}


def _draw(corpora: Mapping[str, Sequence[tuple[str, BoundaryResult, Style]]]) -> Figure:
    figure, grid = panels(len(corpora), 2)
    for (corpus, models), row in zip(corpora.items(), grid, strict=True):
        for name, result, style in models:
            for (task, scores), axes in zip(_tasks(result).items(), row, strict=True):
                draw_points(axes, scores.by_layer, name, **style)
                faint = {**style, "linestyle": "--", "linewidth": 1, "markerfacecolor": "white"}
                draw_points(axes, scores.untrained, "", **faint)
                axes.axhline(scores.distance_alone.value, color=MUTED, linestyle=":", label="distance alone")
                label(axes, f"{corpus}{task}", "layer", "score on unseen documents")
                whole_ticks(axes)
        row[0].plot([], [], color=MUTED, linestyle="--", linewidth=1, label="untrained copy")
    legend(figure)
    return figure


@register_plot(BoundaryResult)
def plot_boundaries(result: BoundaryResult) -> Figure:
    return _draw({"": [("model", result, look(0))]})


@register_section(65, BoundaryResult)
def sections(findings: Findings) -> list[Section]:
    runs = findings.each(BoundaryResult)
    if not runs:
        return []
    corpora = {
        f"{corpus}\n": [
            (run.model, one, findings.look(run.model)) for run, one in runs if run.corpus == corpus
        ]
        for corpus in dict.fromkeys(run.corpus for run, _ in runs)
    }
    rows: list[list[Cell]] = [
        [
            *(findings.title(run), task, layer, number(score)),
            *(number(gains[layer], "+.3f") for gains in (scores.over_distance, scores.over_untrained)),
        ]
        for run, result in runs
        for task, scores in _tasks(result).items()
        for layer, score in scores.by_layer.items()
    ]
    reading = (
        "Each seed has its own line. Only what lies above both the dotted and the dashed line was learned, "
        "and that a probe can read it is no proof that the model uses it."
    )
    columns = ["Model", "Task", "Layer", "Score", "Over distance alone", "Over an untrained copy"]
    blocks: list[Table | Chart] = [
        Chart("boundary probe", "What a linear probe reads of paragraphs", reading, _draw(corpora)),
        Table(
            "boundary probe", "Scores by layer", "Gains are paired by document.", columns, rows, folded=True
        ),
    ]
    return [Section("Paragraphs in the hidden states", blocks)]
