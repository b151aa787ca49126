"""Each head's attention spectrum, and the logits by rotary pair."""

import numpy as np
from matplotlib.figure import Figure

from hrope_hf.analysis.spectra.phases import PhaseResult
from hrope_hf.analysis.spectra.spectrum import SpectrumResult
from hrope_hf.analysis.spectra.waves import BANDS
from hrope_hf.report.blocks import Chart, Number, Section, Table
from hrope_hf.report.drawing import MUTED, colour_bar, draw_map, label, legend, look, panels, whole_ticks
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_plot, register_section
from hrope_hf.report.sections.paths.curvature import mean_cell
from hrope_hf.results.estimates import divide

_LEVELS = ("paragraph", "sentence", "token", "mixed", "unrotated")


@register_plot(SpectrumResult)
def plot_spectrum(result: SpectrumResult) -> Figure:
    figure, grid = panels(1, 3, width=3.3, height=3)
    lines, low, entropy = grid.flat
    bins = result.power.shape[-1]
    shares = divide(result.power, result.power.sum(-1, keepdims=True)).reshape(-1, bins)
    frequencies = (np.arange(bins) + 0.5) / bins
    # The range of the heads, not a line for each: a large model has thousands.
    bottom, middle, top = np.nanquantile(shares, [0.1, 0.5, 0.9], axis=0)
    lines.fill_between(frequencies, bottom, top, color=look(0)["color"], alpha=0.2, linewidth=0)
    lines.semilogy(frequencies, middle, color=look(0)["color"])
    for edge in BANDS["middle"]:
        lines.axvline(edge, color=MUTED, linewidth=1)
    label(lines, "Median head, and 10–90%", "fraction of Nyquist", "share of power")
    for axes, title, heads in (
        (low, "Low band's share", result.head_band_shares["low"]),
        (entropy, "Spectral entropy", result.head_entropies),
    ):
        image = draw_map(axes, heads, vmin=0, vmax=1, origin="lower")
        label(axes, title, "head", "layer")
    colour_bar(figure, image, [low, entropy], "")
    return figure


@register_plot(PhaseResult)
def plot_phases(result: PhaseResult) -> Figure:
    figure, grid = panels(1, 3, width=3.5, height=3)
    bars, by_layer, correlations = grid.flat
    # A layer that skips the rotation doesn't change what a pair is in the others.
    levels = [min(column, key=_LEVELS.index) for column in zip(*result.pair_levels, strict=True)]
    shares = result.pair_shares[..., :-1].mean(1)
    bars.bar(
        range(len(levels)), shares.mean(0), color=[look(_LEVELS.index(name))["color"] for name in levels]
    )
    for level in dict.fromkeys(levels):
        bars.plot([], [], color=look(_LEVELS.index(level))["color"], linewidth=6, label=level)
    label(bars, "Share of the logits", "rotary pair", "mean over heads")
    whole_ticks(bars)
    colour_bar(figure, draw_map(by_layer, shares, origin="lower"), [by_layer], "share")
    label(by_layer, "By layer", "rotary pair", "layer")
    image = draw_map(
        correlations, result.head_entropy_correlations, cmap="RdBu_r", vmin=-1, vmax=1, origin="lower"
    )
    colour_bar(figure, image, [correlations], "correlation")
    label(correlations, "Alignment and entropy", "head", "layer")
    legend(figure)
    return figure


def _spectrum_sections(findings: Findings) -> list[Section]:
    found = [(findings.title(run), result) for run, result in findings.each(SpectrumResult)]
    reading = (
        "A head that spreads its attention smoothly over distance has its power in the low band. One that "
        "looks at a single distance, such as the token before, has a level spectrum and an entropy of 1."
    )
    charts = [
        Chart(f"spectrum-{number}", title, reading, plot_spectrum(result))
        for number, (title, result) in enumerate(found, 1)
    ]
    table = Table(
        "spectrum",
        "Means over the heads",
        "The bands are split at 0.25 and 0.75 of the Nyquist frequency. Documents are pooled, so there are "
        "no intervals. Compare runs only at the same greatest distance.",
        ["Run", *(band.capitalize() for band in BANDS), "Entropy", "Greatest distance"],
        [
            [title, *(Number(x, spec=".3f") for x in (*r.band_shares.values(), r.entropy)), r.max_distance]
            for title, r in found
        ],
    )
    return [Section("Attention spectrum", [*charts, table])] if found else []


def _phase_sections(findings: Findings) -> list[Section]:
    found = [(findings.title(run), result) for run, result in findings.each(PhaseResult)]
    reading = (
        "A logit is a sum of waves, one for each rotary pair. A pair's share is its part in the logits' "
        "variance over a query's keys, which comes from the tokens' content as well as from their "
        "positions."
    )
    charts = [
        Chart(f"phases-{number}", title, reading, plot_phases(result))
        for number, (title, result) in enumerate(found, 1)
    ]
    levels = [level for level in _LEVELS if any(level in result.level_shares for _, result in found)]
    shares = Table(
        "phase-levels",
        "Shares by level",
        "Means over the heads. A mixed pair follows several levels, and unrotated dimensions follow none.",
        ["Run", *(level.capitalize() for level in levels)],
        [[title, *(mean_cell(r.level_shares.get(level), ".3f") for level in levels)] for title, r in found],
    )
    alignment = Table(
        "phase-alignment",
        "Alignment",
        "If aligned phases sharpen attention and strengthen activations, the first correlation is negative "
        "and the second positive. Weighted by attention, alignment favours the largest logits, which builds "
        "in some of the first; uniform weighting doesn't.",
        ["Run", "Keys weighted by", "Alignment", "With entropy", "With feed-forward activity"],
        [
            [
                title,
                r.weighting,
                *map(mean_cell, (r.alignment, r.entropy_correlation, r.activity_correlation)),
            ]
            for title, r in found
        ],
    )
    return [Section("Rotary phases", [*charts, shares, alignment])] if found else []


@register_section(170, SpectrumResult, PhaseResult)
def sections(findings: Findings) -> list[Section]:
    return [*_spectrum_sections(findings), *_phase_sections(findings)]
