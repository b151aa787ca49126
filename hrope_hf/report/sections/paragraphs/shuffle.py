"""The change in depth when paragraphs are shuffled, and the gaps between models' changes."""

from matplotlib.figure import Figure

from hrope_hf.report.blocks import Cell, Chart, Number, Section, Table
from hrope_hf.report.drawing import (
    draw_curve,
    draw_estimates,
    label,
    legend,
    look,
    panels,
    say_missing,
    whole_ticks,
)
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_plot, register_section
from hrope_hf.report.seeds import by_model, reference_model, row_name
from hrope_hf.results.comparisons import GapResult, average, compare_shuffles
from hrope_hf.results.paragraphs.shuffle import ShuffleResult

_LABELS = {"shuffle": "own", "shuffle_text": "text's"}
_AXIS = "shuffled depth − true depth"

Means = dict[tuple[str, str], ShuffleResult]


def _change(result: ShuffleResult) -> Number:
    return Number(result.change, result.interval, result.reason)


@register_plot(ShuffleResult)
def plot_shuffle(result: ShuffleResult) -> Figure:
    figure, grid = panels(1, 2, height=2.8)
    curves, change = grid[0]
    if result.curve:
        draw_curve(curves, result.curve, None, "true order", **look(0))
        draw_curve(curves, result.shuffled_curve, None, "shuffled", linestyle="--", **look(1))
        whole_ticks(curves)
    else:
        say_missing(curves, result.reason)
    label(curves, "Compression curves", "paragraph displacement k", "U(k)")
    draw_estimates(change, [("change", _change(result), look(4))])
    label(change, "Paired change in depth", _AXIS)
    legend(figure)
    return figure


def _mean(seeds: list[ShuffleResult]) -> ShuffleResult:
    try:
        return average(seeds)
    except ValueError as error:
        return ShuffleResult(reason=str(error))


def _chart(findings: Findings, means: dict[str, Means]) -> Chart:
    figure, grid = panels(1, len(means), height=1.1 + 0.3 * max(map(len, means.values())), sharex=True)
    for (name, results), axes in zip(means.items(), grid[0], strict=True):
        rows = [
            (row_name(findings, corpus, model), _change(result), findings.look(model))
            for (corpus, model), result in results.items()
        ]
        draw_estimates(axes, rows)
        label(axes, f"{_LABELS[name].capitalize()} labels", _AXIS)
    reading = (
        "Whole paragraphs change places inside each window, and the separators stay. Left of zero, the "
        "shuffled text has the deeper curve. A depth that comes from the boundaries alone, and not from what "
        "neighbouring paragraphs share, stays at zero."
    )
    return Chart("shuffle", "Change in depth under shuffled paragraphs", reading, figure)


def _changes(means: dict[str, Means]) -> Table:
    rows: list[list[Cell]] = [
        [
            *(corpus, model, _LABELS[name]),
            *(None if depth is None else Number(depth) for depth in (result.depth, result.shuffled_depth)),
            _change(result),
            f"{result.shuffled_windows:,} of {result.windows:,}" if result.windows else None,
            result.uncertainty,
        ]
        for name, results in means.items()
        for (corpus, model), result in results.items()
    ]
    return Table(
        "shuffle",
        "Changes",
        "The shuffled depth is the mean over several random orders. A window with fewer than two whole "
        "paragraphs can't be shuffled, and counts unchanged.",
        [
            "Corpus",
            "Model",
            "Labels",
            "True order",
            "Shuffled",
            "Change",
            "Windows shuffled",
            "Interval over",
        ],
        rows,
    )


def _gaps(findings: Findings, means: Means) -> Table:
    rows: list[list[Cell]] = []
    for (corpus, model), result in means.items():
        first = reference_model(findings, [other for place, other in means if place == corpus], like=model)
        if model == first:
            continue
        try:
            gap = compare_shuffles(means[corpus, first], result)
        except ValueError as error:
            gap = GapResult(reason=str(error))
        reading = {True: "the changes differ", False: "unresolved", None: None}[gap.excludes_zero]
        estimate = Number(gap.gap, gap.interval, gap.reason)
        rows.append([corpus, f"{first} − {model}", estimate, reading, gap.uncertainty])
    return Table(
        "shuffle gaps",
        "Do the models respond differently?",
        "A control's own labels ignore the paragraphs, so on them it can't respond to a shuffle. Here every "
        "model is grouped by the text's paragraphs, and the changes share their documents and draws.",
        ["Corpus", "Models", "Gap between changes", "Reading", "Interval over"],
        rows,
    )


@register_section(50, ShuffleResult)
def sections(findings: Findings) -> list[Section]:
    means = {
        name: {key: _mean(seeds) for key, seeds in groups.items()}
        for name in _LABELS
        if (groups := by_model(findings, ShuffleResult, name))
    }
    if not means:
        return []
    gaps = _gaps(findings, means.get("shuffle_text", {}))
    return [
        Section("Paragraph shuffle", [_chart(findings, means), _changes(means), *[gaps] * bool(gaps.rows)])
    ]
