"""The well as something else varies: the step of training, or the paragraph ladder's top frequency."""

import math

from matplotlib.figure import Figure

from hrope_hf.report.blocks import Cell, Chart, Section, Table, Verdict
from hrope_hf.report.drawing import MUTED, draw_curve, flow, label, legend, panels, say_missing, whole_ticks
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_section
from hrope_hf.results.comparisons import average
from hrope_hf.results.intervals import Interval
from hrope_hf.results.paragraphs.depth import DepthResult

from .depth import depth_estimate

# By (corpus, model), and then by the quantity that varies.
Series = dict[tuple[str, str], dict[float, DepthResult]]


def _by_step(findings: Findings) -> Series:
    watched = {(run.corpus, run.model) for run in findings.results.runs if run.step is not None}
    seeds: dict[tuple[str, str], dict[float, list[DepthResult]]] = {}
    for run in findings.results.runs:
        step = (run.training or {}).get("settings", {}).get("max_steps") if run.step is None else run.step
        depth = run.results.get("depth")
        if (run.corpus, run.model) in watched and step is not None and isinstance(depth, DepthResult):
            seeds.setdefault((run.corpus, run.model), {}).setdefault(step, []).append(depth)
    return {key: {step: average(found[step]) for step in sorted(found)} for key, found in seeds.items()}


def _by_frequency(findings: Findings) -> Series:
    variants = {run.model: run.variant or run.model for run in findings.runs}
    series: Series = {}
    for corpus, model, result in findings.averaged(DepthResult, "depth"):
        if (frequency := findings.top_frequency(model)) is not None:
            series.setdefault((corpus, variants[model]), {})[frequency] = result
    return series


def _depths(points: dict[float, DepthResult]) -> tuple[dict[float, float], dict[float, Interval | None]]:
    curve = {x: result.depth for x, result in points.items() if result.depth is not None}
    return curve, {x: points[x].interval for x in curve}


def _at_edge(result: DepthResult) -> bool:
    return bool(result.curve) and result.depth_at == max(result.curve)


def _plot_steps(findings: Findings, series: Series) -> Figure:
    corpora = list(dict.fromkeys(corpus for corpus, _ in series))
    figure, grid = flow(len(corpora), 2, width=7.2 if len(corpora) == 1 else 4.8)
    for (corpus, model), points in series.items():
        draw_curve(grid[corpora.index(corpus)], *_depths(points), model, **findings.look(model))
    for corpus, axes in zip(corpora, grid, strict=True):
        label(axes, corpus, "step", "depth")
        whole_ticks(axes)
        if not any(len(line.get_xydata()) for line in axes.lines):  # type: ignore[arg-type]
            say_missing(axes)
    legend(figure)
    return figure


def _plot_frequencies(findings: Findings, series: Series) -> Figure:
    corpora = list(dict.fromkeys(corpus for corpus, _ in series))
    frequencies = sorted({frequency for points in series.values() for frequency in points})
    figure, grid = panels(len(corpora), 2)
    for (corpus, variant), points in series.items():
        left, right = grid[corpora.index(corpus)]
        style = findings.look(next(run.model for run in findings.runs if run.variant == variant))
        places = {x: float(result.depth_at) for x, result in points.items() if result.depth_at is not None}
        draw_curve(left, places, None, variant, **style, markersize=7)
        for x in (x for x in places if _at_edge(points[x])):
            left.plot([x], [places[x]], **style, markersize=7, markerfacecolor="white")
        draw_curve(right, *_depths(points), variant, **style)
    for corpus, (left, right) in zip(corpora, grid, strict=True):
        half_turns = {frequency: math.pi / frequency for frequency in frequencies}
        draw_curve(left, half_turns, None, "half a turn of the fastest pair", color=MUTED, linestyle=":")
        for axes, title, y in ((left, "place", "k at the lowest point"), (right, "depth", "depth")):
            axes.set_xscale("log")
            axes.set_xticks(frequencies, [f"{frequency:g}" for frequency in frequencies])
            axes.minorticks_off()
            label(axes, f"{corpus}: the well's {title}", "top frequency, radians per paragraph", y)
    legend(figure)
    return figure


def _table(name: str, title: str, column: str, series: Series, *, folded: bool) -> Table:
    rows: list[list[Cell]] = [
        [
            *(corpus, model, x, depth_estimate(result), result.depth_at),
            None if result.depth is None else Verdict(_at_edge(result)),
            Verdict(result.has_well),
        ]
        for (corpus, model), points in series.items()
        for x, result in points.items()
    ]
    reading = (
        "Where the lowest point is the last k measured, the curve may fall further: raise --max-displacement."
    )
    columns = ["Corpus", "Model", column, "Depth", "At k", "Last k measured", "Well"]
    return Table(name, title, reading, columns, rows, folded=folded)


@register_section(110)
def sections(findings: Findings) -> list[Section]:
    found = []
    if series := _by_frequency(findings):
        reading = (
            "If the encoding sets the well's place, the place grows as the frequency falls, like the "
            "dotted line at π over the frequency. If the text sets it, the place stays level. A hollow "
            "marker is the last k measured, so the bottom may lie further out. Shading is the 95% interval."
        )
        chart = Chart(
            "top-frequency", "Place and depth of the well", reading, _plot_frequencies(findings, series)
        )
        table = _table("top-frequency", "The sweep as numbers", "Top frequency", series, folded=False)
        found.append(Section("Top frequency", [chart, table]))
    if series := _by_step(findings):
        reading = (
            "Each point is a saved checkpoint, on its own labels and the same documents, with a 95% "
            "interval. A line that still falls at its end means that a longer run would dig deeper."
        )
        chart = Chart("depth-by-step", "Depth at each checkpoint", reading, _plot_steps(findings, series))
        table = _table("depth-by-step", "Checkpoints as numbers", "Step", series, folded=True)
        found.append(Section("Depth during training", [chart, table]))
    return found
