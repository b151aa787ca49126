"""The harmonics that a phase sweep raises, and how far they carry."""

from matplotlib.figure import Figure

from hrope_hf.analysis.spectra.harmonics import HarmonicsResult
from hrope_hf.report.blocks import Chart, Section, Table
from hrope_hf.report.drawing import flow, label, legend, look, say_missing, whole_ticks
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_plot, register_section
from hrope_hf.report.sections.paths.curvature import draw_series, mean_cell

_STAGES = {
    "logits": "Logits",
    "attention": "Attention",
    "before": "Before the nonlinearity",
    "after": "After the nonlinearity",
}


@register_plot(HarmonicsResult)
def plot_harmonics(result: HarmonicsResult) -> Figure:
    figure, (overtones, survival, lasting) = flow(3, width=3.3, height=3)
    for index, sweep in enumerate(result.layers):
        name, style = f"layer {sweep.layer} swept", look(index)
        draw_series(overtones, [sweep.overtone_shares[stage] for stage in _STAGES], name, **style)
        draw_series(
            survival, {layer: share or None for layer, share in sweep.survival.items()}, name, **style
        )
        draw_series(lasting, sweep.state_overtone_shares, name, **style)
    overtones.set_xticks(range(len(_STAGES)), list(_STAGES))
    label(overtones, "Overtones by stage", "", "share of the varying power")
    label(survival, "Survival", "layer", "share of the power that varies")
    label(lasting, "Overtones in the states", "layer", "share of the varying power")
    for axes in (survival, lasting):
        whole_ticks(axes)
    if survival.lines:
        survival.set_yscale("log")
    for axes in figure.axes:
        if not axes.lines:
            say_missing(axes, "nothing varies with the angle")
    legend(figure)
    return figure


@register_section(180, HarmonicsResult)
def sections(findings: Findings) -> list[Section]:
    found = [(findings.title(run), result) for run, result in findings.each(HarmonicsResult)]
    if not found:
        return []
    reading = (
        "An angle is added to one layer's queries and swept over a turn. The logits follow it as a pure "
        "wave. Overtones are harmonics 2 and up; before and after refer to the feed-forward network's "
        "nonlinearity."
    )
    charts = [
        Chart(f"harmonics-{number}", title, reading, plot_harmonics(result))
        for number, (title, result) in enumerate(found, 1)
    ]
    table = Table(
        "harmonics",
        "Overtones' share at each stage",
        "The gain is after less before. It is positive if the feed-forward nonlinearity adds overtones to "
        "those that the softmax has already made.",
        ["Run", "Layer swept", *_STAGES.values(), "Gain"],
        [
            [
                *(title, sweep.layer),
                *(mean_cell(sweep.overtone_shares[stage], ".3f") for stage in _STAGES),
                mean_cell(sweep.overtone_gain),
            ]
            for title, result in found
            for sweep in result.layers
        ],
    )
    return [Section("Phase sweep", [*charts, table])]
