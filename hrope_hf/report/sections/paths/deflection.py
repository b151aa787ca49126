"""How far a cue, or a fake merge or split, moves tokens' paths."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from hrope_hf.analysis.paths.deflection import DeflectionResult
from hrope_hf.analysis.paths.edit_deflection import EditDeflectionResult
from hrope_hf.report.blocks import Chart, Number, Section, Table
from hrope_hf.report.drawing import flow, label, legend, look, say_missing, whole_ticks
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_plot, register_section

from .curvature import draw_series, mean_cell

_MEASURES = {
    "final_separation": "Final separation",
    "layerwise_separation": "Layerwise separation",
    "curvature_divergence": "Curvature divergence",
    "angle_gap": "Angle gap",
}
_AXES = ("layers passed", "1 − cos of the states")
_DEFINITIONS = (
    "Final separation is 1 − cos of the last states, and layerwise separation the states' mean distance, in "
    "the model's own units. Curvature divergence is the mean 1 − cos of the steps. The angle gap is in "
    "degrees."
)


def _plot_cues(results: Sequence[tuple[str, DeflectionResult]]) -> Figure:
    figure, panels = flow(len(results), width=3.3 if len(results) > 1 else 4.8, height=2.9)
    for axes, (title, result) in zip(panels, results, strict=True):
        draw_series(axes, result.cue_by_layer, "cue", **look(0))
        draw_series(axes, result.neutral_by_layer, "neutral edit", **look(4))
        label(axes, title, *_AXES)
        whole_ticks(axes)
    legend(figure)
    return figure


@register_plot(DeflectionResult)
def plot_cue(result: DeflectionResult) -> Figure:
    return _plot_cues([(f"{len(result.words)} triples ({result.source})", result)])


def _plot_edits(results: dict[str, list[EditDeflectionResult]]) -> Figure:
    figure, panels = flow(len(results), width=3.3 if len(results) > 1 else 4.8, height=2.9)
    for axes, (title, edits) in zip(panels, results.items(), strict=True):
        for result in edits:
            draw_series(
                axes, result.by_layer, f"fake {result.level} {result.edit}", **look(result.edit == "split")
            )
        label(axes, title, *_AXES)
        whole_ticks(axes)
        if not axes.lines:
            say_missing(axes, "no window has a site to edit")
    legend(figure)
    return figure


@register_plot(EditDeflectionResult)
def plot_edit(result: EditDeflectionResult) -> Figure:
    return _plot_edits({f"{result.sites:,} sites in {result.documents:,} documents": [result]})


def _cue_blocks(findings: Findings) -> list[Chart | Table]:
    found = [(findings.title(run), result) for run, result in findings.each(DeflectionResult)]
    if not found:
        return []
    sources = " and ".join(dict.fromkeys(result.source for _, result in found))
    chart = Chart(
        "deflection",
        "An ambiguous word, with a cue and with a neutral edit",
        f"Each line is the separation from the word's path in the sentence with neither. Triples: {sources}.",
        _plot_cues(found),
    )
    table = Table(
        "deflection",
        "The four measures",
        f"{_DEFINITIONS} A positive excess means that the cue moves the word further. Intervals are over "
        "triples.",
        ["Run", "Measure", "Cue", "Neutral edit", "Excess", "Cue is larger in", "Triples", "Split words"],
        [
            [
                *(title, measure, mean_cell(result.cue[name], ".4g"), mean_cell(result.neutral[name], ".4g")),
                mean_cell(result.excess[name], "+.3g"),
                *(result.cue_wins[name], len(result.words), result.split_words),
            ]
            for title, result in found
            for name, measure in _MEASURES.items()
        ],
    )
    words = Table(
        "deflection-triples",
        "Each triple",
        "The figures behind the means, in the order of the triples.",
        ["Run", "Word", "Edit", *_MEASURES.values()],
        [
            [title, word, edit, *(Number(values[name][row], spec=".4g") for name in _MEASURES)]
            for title, result in found
            for row, word in enumerate(result.words)
            for edit, values in (("cue", result.cue_by_triple), ("neutral", result.neutral_by_triple))
        ],
        folded=True,
    )
    return [chart, table, words]


def _edit_blocks(findings: Findings) -> list[Chart | Table]:
    found: dict[str, list[EditDeflectionResult]] = {}
    for run, result in findings.each(EditDeflectionResult):
        found.setdefault(findings.title(run), []).append(result)
    if not found:
        return []
    chart = Chart(
        "edit-deflection",
        "Tokens after a fake merge or split",
        "No token changes, so the paths start together. A model without the edited channel stays at zero.",
        _plot_edits(found),
    )
    table = Table(
        "edit-deflection",
        "The four measures under a fake edit",
        f"{_DEFINITIONS} Sites weigh equally, and intervals are over documents.",
        ["Run", "Edit", *_MEASURES.values(), "Sites"],
        [
            [
                title,
                f"{r.level} {r.edit}",
                *(mean_cell(r.measures[name], ".3g") for name in _MEASURES),
                r.sites,
            ]
            for title, results in found.items()
            for r in results
        ],
    )
    return [chart, table]


@register_section(160, DeflectionResult, EditDeflectionResult)
def sections(findings: Findings) -> list[Section]:
    blocks = [*_cue_blocks(findings), *_edit_blocks(findings)]
    return [Section("Deflection", blocks)] if blocks else []
