"""One paragraph's curvature landscape, and the heads' effective metrics."""

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from hrope_hf.analysis.paths.landscape import LandscapeResult
from hrope_hf.analysis.paths.metric import MetricResult
from hrope_hf.report.blocks import Chart, Number, Section, Table
from hrope_hf.report.drawing import MUTED, colour_bar, draw_map, label, panels, plain
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_plot, register_section
from hrope_hf.results.estimates import map_mean

_MOST_LABELS = 80


@register_plot(LandscapeResult)
def plot_landscape(result: LandscapeResult) -> Figure:
    angles = np.array(result.angles, dtype=float)
    reach = float(np.abs(angles[np.isfinite(angles)] - 90).max(initial=1))
    scale = {"cmap": "RdBu_r", "vmin": 90 - reach, "vmax": 90 + reach}
    figure, grid = panels(1, 2, width=4.6, height=max(3.3, 0.13 * min(len(angles), _MOST_LABELS)))
    heat, plane = grid.flat
    image = draw_map(heat, angles, **scale)
    if len(angles) <= _MOST_LABELS:
        heat.set_yticks(range(len(angles)), [plain(token[:20]) for token in result.tokens], fontsize=7)
    label(heat, "By token and layer", "turn after layer")

    plane.add_collection(LineCollection(list(result.points), colors=MUTED, linewidths=0.4, alpha=0.5))
    x, y = result.points[:, 1:-1].reshape(-1, 2).T
    plane.scatter(x, y, c=angles.ravel(), s=14, edgecolors=MUTED, linewidths=0.2, zorder=3, **scale)
    label(plane, "Paths in one PCA", *(f"{share:.0%} of the variance" for share in result.explained))
    colour_bar(figure, image, [heat, plane], "turning angle")
    return figure


@register_plot(MetricResult)
def plot_metric(result: MetricResult) -> Figure:
    figure, grid = panels(1, 3, width=3.3, height=3)
    symmetric, positive, rank = grid.flat
    for axes, title, heads in (
        (symmetric, "Symmetric share", result.symmetric_shares),
        (positive, "Positive share", result.positive_shares),
    ):
        image = draw_map(axes, heads, cmap="RdBu_r", vmin=0, vmax=1, origin="lower")
        label(axes, title, "head", "layer")
    colour_bar(figure, image, [symmetric, positive], "share")
    colour_bar(figure, draw_map(rank, result.effective_ranks, vmin=0, origin="lower"), [rank], "dimensions")
    label(rank, "Effective rank", "head", "layer")
    return figure


@register_section(150, LandscapeResult, MetricResult)
def sections(findings: Findings) -> list[Section]:
    landscapes = [
        Chart(
            f"landscape-{number}",
            findings.title(run),
            "Blue turns are flatter than a right angle, and red ones sharper. The angles are measured in the "
            f"full space, so the plane doesn't show them to scale. The last state is {result.last_state}.",
            plot_landscape(result),
        )
        for number, (run, result) in enumerate(findings.each(LandscapeResult), 1)
    ]
    metrics = findings.each(MetricResult)
    charts = [
        Chart(
            f"metric-{number}",
            findings.title(run),
            "A head scores two tokens by a bilinear form. A true metric is symmetric and positive, with both "
            "shares at 1. Random weights give about a half for each.",
            plot_metric(result),
        )
        for number, (run, result) in enumerate(metrics, 1)
    ]
    table = Table(
        "metric",
        "Means over the heads",
        "These are read from the weights, so they have no intervals.",
        ["Run", "Symmetric share", "Positive share", "Effective rank"],
        [
            [
                findings.title(run),
                Number(map_mean(result.symmetric_shares), spec=".3f"),
                Number(map_mean(result.positive_shares), spec=".3f"),
                Number(map_mean(result.effective_ranks), spec=".1f"),
            ]
            for run, result in metrics
        ],
    )
    return [
        *([Section("Curvature landscape", landscapes)] if landscapes else []),
        *([Section("Effective metric", [*charts, table])] if metrics else []),
    ]
