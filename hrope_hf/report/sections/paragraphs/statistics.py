"""The corpus statistics, set against the corpora's order by depth."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from matplotlib.figure import Figure

from hrope_hf.analysis.paragraphs.corpus_statistics import STATISTICS, StatisticsResult
from hrope_hf.report.blocks import Cell, Chart, Number, Section, Table, Verdict
from hrope_hf.report.drawing import (
    MUTED,
    draw_curve,
    flow,
    label,
    legend,
    look,
    panels,
    plain,
    say_missing,
    whole_ticks,
)
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_plot, register_section
from hrope_hf.report.seeds import reference_model
from hrope_hf.results.estimates import Estimate
from hrope_hf.results.paragraphs.depth import DepthResult

Corpora = Mapping[str, StatisticsResult]

_BY_CHANCE = {
    2: "Any statistic orders two corpora.",
    3: "One unrelated statistic in three would order three.",
}


def _decay_figure(corpora: Corpora) -> Figure:
    figure, grid = panels(1, 2, height=2.8)
    curves = (
        ("overlap_curve", "overlap", "Word overlap"),
        ("coherence_curve", "coherence", "Embedding cosine"),
    )
    for (curve, name, title), axes in zip(curves, grid[0], strict=True):
        for index, (corpus, result) in enumerate(corpora.items()):
            if getattr(result, curve):
                draw_curve(axes, getattr(result, curve), None, corpus, **look(index))
        if axes.lines:
            axes.axhline(0, color=MUTED, linewidth=1)
            whole_ticks(axes)
        else:
            say_missing(axes, next(iter(corpora.values())).statistics[name].reason)
        label(axes, title, "paragraphs apart", "excess over shuffled order")
    if len(corpora) > 1:
        legend(figure)
    return figure


@register_plot(StatisticsResult)
def plot_statistics(result: StatisticsResult) -> Figure:
    return _decay_figure({"corpus": result})


def against_depth(deepest_first: Sequence[Estimate]) -> tuple[str | None, Verdict]:
    """How a statistic runs along the corpora, and whether it keeps their order with intervals apart."""
    values = [found.value for found in deepest_first if found.value is not None]
    if len(values) < len(deepest_first):
        return None, Verdict(None, "a corpus lacks it")
    if all(a < b for a, b in pairwise(values)):
        direction = "lower where deeper"
    elif all(a > b for a, b in pairwise(values)):
        direction = "higher where deeper"
    else:
        return "another order", Verdict(False)
    intervals = [found.interval for found in deepest_first if found.interval]
    if len(intervals) < len(deepest_first):
        return direction, Verdict(None, "a corpus has no interval")
    apart = _apart(intervals)
    return direction, Verdict(apart, None if apart else "intervals overlap")


def _apart(intervals: Sequence[tuple[float, float]]) -> bool:
    return all(a[1] < b[0] for a, b in pairwise(sorted(intervals)))


def _depths(findings: Findings, corpora: Corpora) -> tuple[str, dict[str, DepthResult]]:
    """The reference model, and its depths from the deepest up, on the corpora that have statistics."""
    found = [
        row
        for row in findings.averaged(DepthResult, "depth")
        if row[0] in corpora and row[2].depth is not None
    ]
    if not found:
        return "", {}
    reference = reference_model(findings, [model for _, model, _ in found])
    found.sort(key=lambda row: row[2].depth or 0)
    return reference, {corpus: result for corpus, model, result in found if model == reference}


def _depth_figure(corpora: Corpora, depths: Mapping[str, DepthResult]) -> Figure:
    figure, grid = flow(len(STATISTICS), 4, width=2.6, height=2.3, sharey=True)
    for number, (name, axes) in enumerate(zip(STATISTICS, grid, strict=True)):
        for index, (corpus, result) in enumerate(corpora.items()):
            found = result.statistics[name]
            if corpus in depths and found.value is not None:
                depth, style = depths[corpus], look(index)
                axes.plot([found.value], [depth.depth or 0], linestyle="", label=plain(corpus), **style)
                axes.vlines(found.value, *depth.interval or (0, 0), color=style["color"], alpha=0.5)
                if found.interval:
                    axes.hlines(depth.depth or 0, *found.interval, color=style["color"], alpha=0.5)
        if not axes.lines:
            say_missing(axes)
        label(axes, name.replace("_", " ").capitalize(), y="" if number % 4 else "depth")
    legend(figure)
    return figure


def _table(corpora: Corpora, depths: Mapping[str, DepthResult], model: str) -> Table:
    order = [*depths, *(corpus for corpus in corpora if corpus not in depths)]
    rows: list[list[Cell]] = []
    for name, meaning in STATISTICS.items():
        found = [corpora[corpus].statistics[name] for corpus in order]
        spec = ",.1f" if name.endswith(("_length", "_life")) else ".3f"
        rows.append([meaning, *(Number(one.value, one.interval, one.reason, spec) for one in found)])
        if len(depths) > 1:
            rows[-1] += against_depth(found[: len(depths)])
    reading = "From the text alone, with 95% intervals over documents. The formulas are this project's own. "
    if len(depths) < 2:
        reading += "Setting them against depth takes two corpora or more that have one."
        return Table("corpus statistics", "Eight statistics", reading, ["Statistic", *order], rows)

    cells = [Number(result.depth, result.interval) for result in depths.values()]
    cells += [Number(None, reason="left out of the order")] * (len(order) - len(depths))
    rows.insert(0, [f"depth of {model}", *cells, None, None])
    reading += (
        "Corpora run from the deepest to the shallowest. A statistic separates them if it keeps that order "
        "and no intervals overlap. "
    )
    reading += _BY_CHANCE.get(len(depths), "")
    if not _apart([result.interval for result in depths.values() if result.interval]):
        reading += " The depths' own intervals overlap, so their order is itself uncertain."
    columns = ["Statistic", *order, "Against depth", "Separates them"]
    return Table("corpus statistics", "Eight statistics", reading, columns, rows)


@register_section(70, StatisticsResult)
def sections(findings: Findings) -> list[Section]:
    # They belong to a corpus, but `run_analyses` leaves them with a run.
    corpora = {run.corpus: result for run, result in reversed(findings.each(StatisticsResult))}
    for name, record in findings.results.corpora.items():
        for result in record.results.values():
            if isinstance(result, StatisticsResult):
                corpora[name] = result
    if not corpora:
        return []
    corpora = {name: corpora[name] for name in (*findings.results.corpora, *corpora) if name in corpora}
    model, depths = _depths(findings, corpora)
    reading = "How much more alike two paragraphs of a document are than they would be in a random order."
    blocks: list[Table | Chart] = [
        _table(corpora, depths, model),
        Chart("corpus similarity", "Similarity by distance", reading, _decay_figure(corpora)),
    ]
    if len(depths) > 1:
        reading = f"Each corpus's depth under {model}, on its own labels. Lines are 95% intervals."
        blocks.append(
            Chart("corpus statistics", "Statistics against depth", reading, _depth_figure(corpora, depths))
        )
    return [Section("Corpus statistics", blocks)]
