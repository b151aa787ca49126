"""How tokens' paths through the layers bend."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hrope_hf.analysis.paths.curvature import CurvatureResult
from hrope_hf.analysis.paths.geometry import FLAT, SHARP
from hrope_hf.report.blocks import Cell, Chart, Number, Section, Table
from hrope_hf.report.drawing import (
    MUTED,
    Place,
    Style,
    draw_curve,
    label,
    legend,
    look,
    panels,
    say_missing,
    whole_ticks,
)
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_plot, register_section
from hrope_hf.results.estimates import Estimate

_FIGURES = {
    "flat_share": ("Flat share", ".4f"),
    "sharp_share": ("Sharp share", ".4f"),
    "mean_angle": ("Mean angle", ".2f"),
    "length_to_chord": ("Length to chord", ".3f"),
}
_BRANCHES = {"attention": "Attention", "feed_forward": "Feed-forward", "other": "Norms and other"}


def mean_cell(mean: Estimate | None, spec: str = "+.3f") -> Number | None:
    """An empty cell for a figure that wasn't measured."""
    return None if mean is None else Number(mean.value, mean.interval, spec=spec)


def draw_series(
    axes: Axes,
    points: Sequence[Estimate | float | None] | Mapping[Place, Estimate | float | None],
    name: str,
    **style: Any,
) -> None:
    """A line through a list or a dict of numbers or `Estimate`s, without those that are undefined."""
    items = points.items() if isinstance(points, Mapping) else enumerate(points)
    means = {x: y if isinstance(y, Estimate) else Estimate(y) for x, y in items}
    curve = {x: mean.value for x, mean in means.items() if mean.value is not None}
    if curve:
        draw_curve(axes, curve, {x: means[x].interval for x in curve}, name, **style)


def _plot(results: Sequence[tuple[str, CurvatureResult, Style]]) -> Figure:
    figure, grid = panels(2, 2, width=4.4, height=2.8)
    spread, by_layer, transport, boundary = grid.flat
    spread.axvspan(FLAT, SHARP, color=MUTED, alpha=0.12, linewidth=0)
    by_layer.axhline(90, color=MUTED, linewidth=1)
    for name, result, style in results:
        if seen := np.flatnonzero(result.angle_counts).tolist():
            total = sum(result.angle_counts)
            shares = {x + 0.5: result.angle_counts[x] / total for x in range(seen[0], seen[-1] + 1)}
            draw_series(spread, shares, name, color=style["color"])
        draw_series(by_layer, result.layer_angles, name, **style)
        draw_series(transport, result.layer_turn_shares.get("attention", []), name, **style)
        draw_series(boundary, result.boundary_angles, name, **style)
    label(spread, "Turning angles", "degrees", "share per degree")
    label(by_layer, "By layer", "turn after layer", "mean angle")
    label(transport, "Attention's share of the turn", "turn after layer", "share")
    label(boundary, "From a paragraph's start", "tokens", "mean angle")
    whole_ticks(by_layer)
    whole_ticks(transport)
    if distances := sorted({x for _, result, _ in results for x in result.boundary_angles}):
        boundary.set_xscale("symlog", base=2, linthresh=1, linscale=0.5)
        boundary.set_xticks(distances, [str(x) for x in distances])
    else:
        say_missing(boundary, "no window holds a paragraph boundary")
    if not transport.lines:
        say_missing(transport, "the layers' two branches were not found")
    return figure


@register_plot(CurvatureResult)
def plot_curvature(result: CurvatureResult) -> Figure:
    return _plot([("", result, look(0))])


def _figure_rows(place: list[Cell], result: CurvatureResult) -> list[list[Cell]]:
    return [
        [
            *place,
            title,
            Number(getattr(result, name), result.intervals[name], spec=spec),
            Number(getattr(result, f"null_{name}", 90.0), spec=spec),
            mean_cell(result.over_null.get(name), f"+{spec}"),
            Number(result.p_values[name], spec=".3f") if name in result.p_values else None,
            mean_cell(result.untrained.get(name), spec),
            mean_cell(result.over_untrained.get(name), f"+{spec}"),
        ]
        for name, (title, spec) in _FIGURES.items()
    ]


@register_section(140, CurvatureResult)
def sections(findings: Findings) -> list[Section]:
    found = findings.each(CurvatureResult)
    if not found:
        return []
    figure = _plot([(findings.title(run), result, findings.look(run.model)) for run, result in found])
    legend(figure)
    chart = Chart(
        "curvature",
        "Turning angles",
        "A token's states form a path, which turns between each layer's step and the next. Zero degrees is "
        "straight on. Random directions turn by about 90; left of the grey band a turn is flat, and right of "
        "it sharp.",
        figure,
    )
    figures = Table(
        "curvature",
        "Against random directions and an untrained copy",
        "The null keeps each path's step lengths and draws their directions at random. An untrained model "
        "can differ from it too, so only the excess over the untrained copy is due to training; ask for that "
        "with the option untrained. Intervals and p need ten documents.",
        ["Run", "Figure", "Measured", "Null", "Over the null", "p", "Untrained", "Over untrained"],
        [row for run, result in found for row in _figure_rows([findings.title(run)], result)],
    )
    shares = Table(
        "curvature-transport",
        "What turns the path",
        "Each branch's share of the part of a step that lies at right angles to the step before. The shares "
        "add to one. An angle beside a step of zero length is undefined, and is left out everywhere.",
        ["Run", *_BRANCHES.values(), "Tokens", "Undefined angles", "Last state"],
        [
            [
                findings.title(run),
                *(
                    mean_cell(result.turn_shares.get(branch)) or Number(reason=result.turn_shares_reason)
                    for branch in _BRANCHES
                ),
                *(result.tokens, result.undefined_angles, result.last_state),
            ]
            for run, result in found
        ],
    )
    boundaries = Table(
        "curvature-boundaries",
        "By distance from a paragraph's start",
        "Each row covers the distances up to the next row's. Paragraphs open with particular words, so "
        "compare with a model that has no paragraph channel before crediting the channel.",
        ["Run", "Tokens from the start", "Mean angle", "Length to chord"],
        [
            [findings.title(run), x, mean_cell(angle, ".2f"), mean_cell(result.boundary_ratios.get(x), ".3f")]
            for run, result in found
            for x, angle in result.boundary_angles.items()
        ],
        folded=True,
    )
    return [Section("Curvature", [chart, figures, shares, *([boundaries] if boundaries.rows else [])])]
