"""Paired gaps between models, and each model's spread across corpora."""

from matplotlib.figure import Figure

from hrope_hf.report.blocks import Cell, Chart, Number, Section, Table
from hrope_hf.report.drawing import draw_estimates, label, look, panels
from hrope_hf.report.findings import LABELS, Findings
from hrope_hf.report.registry import register_plot, register_section
from hrope_hf.results.comparisons import GapResult, SpreadResult
from hrope_hf.results.paragraphs.depth import DepthResult

from .depth import depth_estimate


def _gap(result: GapResult) -> Number:
    return Number(result.gap, result.interval, result.reason)


@register_plot(GapResult)
def plot_gap(result: GapResult) -> Figure:
    figure, grid = panels(height=1.4)
    draw_estimates(grid[0, 0], [("a − b", _gap(result), look(0))])
    label(grid[0, 0], "Paired gap", "difference in log attention")
    return figure


@register_plot(SpreadResult)
def plot_spread(result: SpreadResult) -> Figure:
    rows = [("spread of a", Number(result.spread, result.interval), look(0))]
    if result.difference is not None:
        rows.append(("spread of b", Number(result.other_spread, result.other_interval), look(1)))
        rows.append(("a − b", Number(result.difference, result.difference_interval), look(4)))
    figure, grid = panels(height=2)
    draw_estimates(grid[0, 0], rows)
    label(grid[0, 0], "Spread across corpora", "range of depth")
    return figure


def _gaps(findings: Findings) -> list[tuple[str, str, str, str, GapResult]]:
    """(corpus, a, b, the depth's name, gap), with a pair's two gaps next to each other."""
    rows = [
        (found.corpus, found.a, found.b, found.name, found.result)
        for found in findings.like_for_like(findings.summary.gaps)
        if found.corpus is not None and found.b is not None and isinstance(found.result, GapResult)
    ]
    return sorted(
        rows, key=lambda row: (findings.corpora.index(row[0]), *map(findings.models.index, row[1:3]))
    )


def _reading(a: str, b: str, result: GapResult) -> str | None:
    if result.gap is None:
        return None
    return f"{a if result.gap < 0 else b} is deeper" if result.excludes_zero else "unresolved"


def gap_table(findings: Findings) -> Table:
    rows: list[list[Cell]] = [
        [
            corpus,
            f"{a} − {b}",
            LABELS[name].removesuffix(" labels"),
            _gap(gap),
            _reading(a, b, gap),
            gap.uncertainty,
        ]
        for corpus, a, b, name, gap in _gaps(findings)
    ]
    return Table(
        "gaps",
        "Both gaps",
        "The gap with each model on its own labels is this project's reading of the paper; it mixes a "
        "difference of models with a difference of labels. On the text's labels only the models differ. "
        "Both depths are taken on the same documents and the same k, and a gap whose interval includes "
        "zero is unresolved.",
        ["Corpus", "Models", "Labels", "Gap", "Reading", "Interval over"],
        rows,
    )


def _plot_gaps(findings: Findings) -> Figure:
    gaps = _gaps(findings)
    figure, grid = panels(1, 2, height=1.1 + 0.17 * len(gaps), sharex=True, sharey=True)
    for (name, labels), axes in zip(LABELS.items(), grid[0], strict=True):
        rows = [
            (
                f"{corpus}: {a} − {b}" if len(findings.corpora) > 1 else f"{a} − {b}",
                _gap(gap),
                findings.look(b),
            )
            for corpus, a, b, measured, gap in gaps
            if measured == name
        ]
        draw_estimates(axes, rows)
        label(axes, labels.capitalize(), "gap in depth")
    return figure


def _spread_section(findings: Findings) -> Section:
    title = "Spread across corpora"
    if not findings.summary.spreads:
        return Section(
            title, ["Not identifiable: a spread needs two corpora or more. `hrope study` takes several."]
        )
    rows: list[list[Cell]] = []
    for found in findings.like_for_like(findings.summary.spreads):
        result = found.result
        assert isinstance(result, SpreadResult)
        other: list[Cell] = [found.b, None, None]
        if result.difference is not None:
            other[1] = Number(result.other_spread, result.other_interval, spec=".3f")
            other[2] = Number(result.difference, result.difference_interval)
        own = Number(result.spread, result.interval, result.reason, spec=".3f")
        rows.append([LABELS[found.name].removesuffix(" labels"), found.a, own, *other])
    table = Table(
        "spread",
        "Range of depth",
        "A spread is a model's deepest corpus against its shallowest. If the well reflects the text and "
        "not the encoding, hRoPE's spread exceeds its control's, and the difference lies above zero.",
        ["Labels", "Model", "Spread", "Other model", "Its spread", "Difference"],
        rows,
    )
    depths = findings.averaged(DepthResult, "depth")
    figure, grid = panels(width=7.2, height=1 + 0.27 * len(depths))
    dots = [
        (f"{model}, {corpus}", depth_estimate(result), findings.look(model))
        for corpus, model, result in sorted(depths, key=lambda row: findings.models.index(row[1]))
    ]
    draw_estimates(grid[0, 0], dots)
    label(grid[0, 0], "", "depth on the model's own labels")
    reading = "The further apart one model's dots lie, the more its depth depends on the corpus."
    return Section(title, [Chart("spread", "Depth by corpus", reading, figure), table])


@register_section(30, GapResult, SpreadResult)
def sections(findings: Findings) -> list[Section]:
    if not findings.averaged(DepthResult, "depth"):
        return []
    if not _gaps(findings):
        return [_spread_section(findings)]
    reading = "Left of zero, the first model's curve dips lower. Lines are 95% intervals."
    chart = Chart("gaps", "Paired gaps in depth", reading, _plot_gaps(findings))
    return [Section("Gaps between models", [chart, gap_table(findings)]), _spread_section(findings)]
