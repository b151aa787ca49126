"""The three checks against seeing a well that isn't there."""

from matplotlib.figure import Figure

from hrope_hf.report.blocks import Cell, Chart, Number, Section, Table, Verdict
from hrope_hf.report.drawing import draw_curve, legend, panels
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_section
from hrope_hf.results.paragraphs.depth import DepthResult

from .depth import depth_estimate, finish_curves, labelled_depths


def _plot(findings: Findings) -> Figure:
    figure, grid = panels(len(findings.corpora), 2, sharey="row")
    for corpus, (left, right) in zip(findings.corpora, grid, strict=True):
        reason = None
        for _, model, result in (row for row in findings.averaged(DepthResult, "depth") if row[0] == corpus):
            if result.matched_curve:
                draw_curve(left, result.matched_curve, result.matched_band, model, **findings.look(model))
            if result.floor:
                draw_curve(right, result.floor, None, model, **findings.look(model), linestyle=":")
            reason = reason or result.well_reason
        finish_curves(left, f"{corpus}: at matched distances", reason)
        finish_curves(right, f"{corpus}: position alone (floor)", reason)
    legend(figure)
    return figure


def _matched_table(findings: Findings) -> Table:
    rows: list[list[Cell]] = [
        [
            *(corpus, model, labels),
            Number(min(result.matched_curve.values(), default=None)),
            None if result.rebound is None else Number(result.rebound, result.rebound_interval),
            Verdict(result.has_well, result.well_reason),
        ]
        for corpus, model, labels, result in labelled_depths(findings)
    ]
    return Table(
        "check-distances",
        "1. Does the dip survive matched distances?",
        "A larger k goes with longer distances, which can bend a steady slope into a dip. The matched "
        "curve gives every k the same mix of distances. It has a well only if it falls to an inner minimum "
        "and then rebounds by more than the interval.",
        ["Corpus", "Model", "Labels", "Lowest matched point", "Rebound", "Well"],
        rows,
    )


def _floor_table(findings: Findings) -> Table:
    rows: list[list[Cell]] = []
    for corpus, model, labels, result in labelled_depths(findings):
        there = Number(result.floor.get(result.depth_at or 0))
        rows.append(
            [
                corpus,
                model,
                labels,
                Number(result.depth, result.interval),
                there,
                Number(result.floor_depth),
            ]
        )
    return Table(
        "check-floor",
        "2. Would position alone give it?",
        "The floor scores the average attention map of all windows on the same labels. That map knows "
        "positions and no text, so a depth near its floor says nothing about paragraphs.",
        ["Corpus", "Model", "Labels", "Depth", "Floor at that k", "Lowest floor"],
        rows,
    )


def _label_table(findings: Findings) -> Table:
    on_text = {
        (corpus, model): result for corpus, model, result in findings.averaged(DepthResult, "depth_text")
    }
    rows: list[list[Cell]] = [
        [
            corpus,
            model,
            depth_estimate(own),
            depth_estimate(on_text[corpus, model]) if (corpus, model) in on_text else None,
        ]
        for corpus, model, own in findings.averaged(DepthResult, "depth")
    ]
    return Table(
        "check-labels",
        "3. Is it the model, or the labels?",
        "Real paragraphs differ in topic, so a model can show a dip on the text's labels with no paragraph "
        "channel at all. To compare models, read down the last column, where all are scored on the same "
        "labels. The two columns differ only for a control.",
        ["Corpus", "Model", "Depth on its own labels", "Depth on the text's labels"],
        rows,
    )


@register_section(20)
def sections(findings: Findings) -> list[Section]:
    if not labelled_depths(findings):
        return []
    chart = Chart(
        "checks",
        "Matched curves and floors",
        "Each model is on its own labels. A real well keeps its shape on the left, and is much deeper than "
        "the floor on the right.",
        _plot(findings),
    )
    intro = "There are three ways to see a well that isn't there. The checks for them are this project's own."
    tables = [_matched_table(findings), _floor_table(findings), _label_table(findings)]
    return [Section("Three checks", [intro, chart, *tables])]
