"""The compression curves, their depths, and the three baselines."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hrope_hf.report.blocks import Cell, Chart, Number, Section, Table, Verdict
from hrope_hf.report.drawing import (
    MUTED,
    Style,
    draw_curve,
    label,
    legend,
    look,
    panels,
    say_missing,
    whole_ticks,
)
from hrope_hf.report.findings import LABELS, Findings
from hrope_hf.report.registry import register_plot, register_section
from hrope_hf.results.paragraphs.depth import DepthResult

K_AXIS = "k, paragraphs back from the query"
U_AXIS = "U(k), change in log attention"


def depth_estimate(result: DepthResult) -> Number:
    return Number(result.depth, result.interval, result.reason)


def labelled_depths(findings: Findings) -> list[tuple[str, str, str, DepthResult]]:
    """(corpus, model, labels, result). A model whose own labels are the text's appears once."""
    rows = []
    for corpus, models in findings.summary.averages.items():
        for model, named in models.items():
            found = {
                labels: result
                for name, labels in LABELS.items()
                if isinstance(result := named.get(name), DepthResult)
            }
            if len(found) == 2 and _same(*found.values()):
                found = {"own = text's": found["own labels"]}
            rows += [
                (corpus, model, labels.removesuffix(" labels"), result) for labels, result in found.items()
            ]
    return rows


def _same(own: DepthResult, text: DepthResult) -> bool:
    return (own.curve, own.pairs, own.reason) == (text.curve, text.pairs, text.reason)


def finish_curves(axes: Axes, title: str, reason: str | None) -> None:
    """Label a panel of curves over k, or say why it is empty."""
    label(axes, title, K_AXIS, U_AXIS)
    if not axes.lines:
        say_missing(axes, reason)
        return
    if not axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
        axes.set_ylabel("")
    axes.axhline(0, color=MUTED, linewidth=1, zorder=1)
    whole_ticks(axes)


def _draw(axes: Axes, result: DepthResult, name: str, style: Style) -> None:
    if result.curve:
        draw_curve(axes, result.curve, result.band, name, **style)
    if result.depth_at is not None:
        ring = {"marker": "o", "markersize": 11, "markerfacecolor": "none", "color": style["color"]}
        axes.plot([result.depth_at], [result.curve[result.depth_at]], **ring)


@register_plot(DepthResult)
def plot_depth(result: DepthResult) -> Figure:
    figure, grid = panels(width=6.4, height=3.8)
    axes = grid[0, 0]
    _draw(axes, result, "curve", look(0))
    if result.matched_curve:
        draw_curve(axes, result.matched_curve, None, "matched distances", **look(1), linestyle="--")
    if result.floor:
        draw_curve(axes, result.floor, None, "position alone (floor)", color=MUTED, linestyle=":")
    depth = depth_estimate(result)
    finish_curves(axes, f"Depth {depth.text} {depth.bounds}", result.reason)
    legend(figure)
    return figure


def plot_curves(findings: Findings) -> Figure:
    """Every model side by side: a row for each corpus, and a column for each choice of labels."""
    both = any(labels == "text's" for _, _, labels, _ in labelled_depths(findings))
    names = list(LABELS) if both else ["depth"]
    size = {"width": 4.8, "height": 3.3} if both else {"width": 7.2, "height": 3.8}
    figure, grid = panels(len(findings.corpora), len(names), sharey="row", **size)
    for corpus, row in zip(findings.corpora, grid, strict=True):
        for name, axes in zip(names, row, strict=True):
            reason = None
            for _, model, result in (r for r in findings.averaged(DepthResult, name) if r[0] == corpus):
                _draw(axes, result, model, findings.look(model))
                reason = reason or result.reason
            where = "each model's own labels" if name == "depth" else "the text's labels"
            finish_curves(axes, f"{corpus}: {where}" if both else corpus, reason)
    legend(figure)
    return figure


def depth_table(findings: Findings) -> Table:
    rows: list[list[Cell]] = []
    for corpus, model, labels, result in labelled_depths(findings):
        verdicts = (
            [Verdict(result.has_compression), Verdict(result.has_well)]
            if result.depth is not None
            else [None] * 2
        )
        rows.append(
            [
                corpus,
                model,
                labels,
                depth_estimate(result),
                result.depth_at,
                *verdicts,
                result.documents,
                result.uncertainty,
            ]
        )
    return Table(
        "depth",
        "Depth",
        "The depth U* is the curve's lowest point, with a 95% interval; more negative is deeper. The "
        "lowest of several noisy points is biased downward, so there is compression only where the band "
        "lies below zero and the floor, and a well only where the first check below finds a rebound. An "
        "interval over documents only doesn't cover what another training seed would change.",
        ["Corpus", "Model", "Labels", "Depth", "At k", "Compression", "Well", "Documents", "Interval over"],
        rows,
    )


def _baseline_table(findings: Findings) -> Table:
    baselines = ("same_paragraph", "all_pairs", "linear")
    rows: list[list[Cell]] = []
    for corpus, model, labels, result in labelled_depths(findings):
        depths = [Number(result.baseline_depths.get(b), result.baseline_intervals.get(b)) for b in baselines]
        vertex_note = result.vertex_reason if result.depth is not None else None
        rows.append(
            [
                corpus,
                model,
                labels,
                *depths,
                Number(result.vertex_depth, result.vertex_interval, vertex_note),
            ]
        )
    used = findings.averaged(DepthResult)[0][2].baseline
    return Table(
        "baselines",
        "Depth under each baseline",
        "A pair is compared with pairs inside one paragraph at the same token distance, with all pairs at "
        f"that distance, or with a straight line fitted over distance. The rest of this page uses {used}. "
        "Where the three disagree, the depth depends on that choice. The vertex is the bottom of a "
        "parabola fitted to the curve, as in the paper; it is sensitive to the range of k.",
        ["Corpus", "Model", "Labels", *baselines, "Vertex"],
        rows,
    )


def _curve_table(findings: Findings) -> Table:
    rows: list[list[Cell]] = [
        [
            *(corpus, model, labels, k, pairs),
            Number(result.curve.get(k), result.band.get(k)),
            Number(result.matched_curve.get(k), result.matched_band.get(k)),
            Number(result.floor.get(k)),
        ]
        for corpus, model, labels, result in labelled_depths(findings)
        for k, pairs in result.pairs.items()
    ]
    return Table(
        "curves",
        "The curves as numbers",
        "Each point of each curve with its band. A k with too few pairs or documents has no figure.",
        ["Corpus", "Model", "Labels", "k", "Pairs", "U", "Matched", "Floor"],
        rows,
        folded=True,
    )


@register_section(10, DepthResult)
def sections(findings: Findings) -> list[Section]:
    if not labelled_depths(findings):
        return []
    curves = Chart(
        "curves",
        "Compression curves",
        "Below zero, a token pays less attention to a token k paragraphs back than the baseline at exactly "
        "the same token distance: −0.1 is about 10% less. A band holds for all k at once, at 95%, and a "
        "ring marks the lowest point. A control's own labels are the random or periodic paragraphs that it "
        "is given; the text's labels are the real ones. A model with no identifiable point has no line.",
        plot_curves(findings),
    )
    tables = [depth_table(findings), _baseline_table(findings), _curve_table(findings)]
    return [Section("The compression well", [curves, *tables])]
