"""The well by frequency: the compression curve with each paragraph pair silenced."""

from matplotlib.figure import Figure

from hrope_hf.analysis.spectra.frequencies import FrequencyResult, Silenced
from hrope_hf.report.blocks import Cell, Chart, Number, Section, Table
from hrope_hf.report.drawing import (
    INK,
    MUTED,
    draw_curve,
    flow,
    label,
    legend,
    look,
    say_missing,
    whole_ticks,
)
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_plot, register_section
from hrope_hf.report.sections.paths.curvature import mean_cell

# A learned M turns every pair, and the table has them all.
_MOST_LINES = 7


def _name(entry: Silenced) -> str:
    return "all pairs" if entry.frequency is None else f"pair {entry.pairs[0]}, {entry.frequency:.3g} rad"


@register_plot(FrequencyResult)
def plot_frequencies(result: FrequencyResult) -> Figure:
    figure, (curves, parts) = flow(2, width=4.6)
    label(curves, "The curve with a pair silenced", "paragraph displacement k", "U(k)")
    label(parts, "The pair's part", "paragraph displacement k", "part in U(k)")
    if result.all_silenced is None:
        for axes in (curves, parts):
            say_missing(axes, result.reason)
        return figure
    for axes in (curves, parts):
        axes.axhline(0, color=MUTED, linewidth=1)
        whole_ticks(axes)
    draw_curve(curves, result.curve, result.band, "none silenced", color=INK, linewidth=2.6)
    largest = sorted(result.silenced, key=lambda entry: -max(map(abs, entry.part.values()), default=0))
    shown = [entry for entry in result.silenced if entry in largest[:_MOST_LINES]]
    lines = [(entry, look(index)) for index, entry in enumerate(shown)]
    for entry, style in [*lines, (result.all_silenced, {"color": MUTED, "linestyle": "--"})]:
        draw_curve(curves, entry.curve, None, _name(entry), **style)
        draw_curve(parts, entry.part, entry.part_band, _name(entry), **style)
    legend(figure)
    return figure


def _rows(title: str, result: FrequencyResult) -> list[list[Cell]]:
    rows: list[list[Cell]] = [
        [title, "none", Number(result.depth, reason=result.reason), result.depth_at, None]
    ]
    for entry in _entries(result):
        rows.append([title, _name(entry), Number(entry.depth), entry.depth_at, mean_cell(entry.depth_part)])
    return rows


def _entries(result: FrequencyResult) -> list[Silenced]:
    together = result.all_silenced
    return [*result.silenced, *([together] if together and together.frequency is None else [])]


@register_section(130, FrequencyResult)
def sections(findings: Findings) -> list[Section]:
    found = [(findings.title(run), result) for run, result in findings.each(FrequencyResult)]
    if not found:
        return []
    reading = (
        "A silenced pair no longer turns with the paragraph coordinate. Its part is negative where it digs "
        "the curve. A pair of frequency ω that only rewards equal paragraphs digs deepest near k = π / ω."
    )
    charts = [
        Chart(f"frequencies-{number}", title, reading, plot_frequencies(result))
        for number, (title, result) in enumerate(found, 1)
    ]
    depths = Table(
        "frequencies",
        "Depth with each pair silenced",
        "The part is the model's depth less the silenced one, paired on the same documents. Parts needn't "
        "add up. What is left with all pairs silenced comes from the tokens and the other two coordinates.",
        ["Run", "Silenced", "Depth", "At k", "Part in the depth"],
        [row for title, result in found for row in _rows(title, result)],
    )
    parts = Table(
        "frequency-parts",
        "Each pair's part in U(k)",
        "A pair's intervals hold for all k at once.",
        ["Run", "Silenced", "k", "U(k)", "Part"],
        [
            [title, _name(entry), k, Number(entry.curve[k]), Number(part, entry.part_band[k])]
            for title, result in found
            for entry in _entries(result)
            for k, part in entry.part.items()
        ],
        folded=True,
    )
    return [Section("The well by frequency", [*charts, depths, *([parts] if parts.rows else [])])]
