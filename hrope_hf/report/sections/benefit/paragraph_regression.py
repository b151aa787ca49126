"""Attention across a boundary, against the coherence of its two paragraphs."""

from matplotlib.figure import Figure

from hrope_hf.analysis.benefit.paragraph_regression import PREDICTORS, RegressionResult
from hrope_hf.report.blocks import Cell, Chart, Number, Section, Table
from hrope_hf.report.drawing import Style, draw_estimates, label, look, panels
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_plot, register_section


def _slope(result: RegressionResult, name: str) -> Number:
    return Number(**vars(result.slopes[name]), spec="+.4f")


def _draw(title: str, rows: list[tuple[str, Number, Style]]) -> Figure:
    figure, ((axes,),) = panels(width=6, height=1 + 0.3 * len(rows))
    draw_estimates(axes, rows)
    label(axes, title, "log attention for one standard deviation")
    return figure


@register_plot(RegressionResult)
def plot_regression(result: RegressionResult) -> Figure:
    return _draw("Slopes of the contrast", [(name, _slope(result, name), look(0)) for name in PREDICTORS])


@register_section(75, RegressionResult)
def sections(findings: Findings) -> list[Section]:
    runs = findings.each(RegressionResult)
    if not runs:
        return []
    drawn = [(findings.title(run), _slope(one, "coherence"), findings.look(run.model)) for run, one in runs]
    rows: list[list[Cell]] = [
        [findings.title(run), *(_slope(one, name) for name in PREDICTORS), one.paragraph_pairs, one.documents]
        for run, one in runs
    ]
    blocks: list[Table | Chart] = [
        Chart(
            "paragraph regression",
            "Does coherence draw attention across a boundary?",
            "Right of zero, a paragraph attends more to the one before it where the two are alike in "
            "meaning, at equal length, lexical diversity and position.",
            _draw("Slope on coherence", drawn),
        ),
        Table(
            "paragraph regression",
            "Slopes of the contrast at k = 1",
            "In log attention for one standard deviation. Errors are clustered by document.",
            ["Model", *map(str.capitalize, PREDICTORS), "Paragraph pairs", "Documents"],
            rows,
        ),
    ]
    return [Section("Paragraph regression", blocks)]
