"""Loss curves and held-out loss, from the runs' training records."""

from collections.abc import Iterator
from statistics import fmean, stdev

from matplotlib.figure import Figure

from hrope_hf.core.types import Record
from hrope_hf.report.blocks import Cell, Chart, Number, Section, Table
from hrope_hf.report.drawing import draw_curve, label, legend, panels, whole_ticks
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_section
from hrope_hf.results.intervals import student

_HISTORIES = {"train_history": "training batches", "held_out_history": "held-out sample"}


def _records(findings: Findings) -> Iterator[tuple[str, str, list[Record]]]:
    """(corpus, model, each seed's training record)."""
    for corpus in findings.corpora:
        for model in findings.models:
            runs = [run for run in findings.runs if (run.corpus, run.model) == (corpus, model)]
            if records := [run.training for run in runs if run.training and "held_out_loss" in run.training]:
                yield corpus, model, records


def _plot(findings: Findings) -> Figure:
    corpora = list(dict.fromkeys(corpus for corpus, _, _ in _records(findings)))
    figure, grid = panels(len(corpora), 2, height=3)
    for corpus, model, records in _records(findings):
        for axes, (history, title) in zip(grid[corpora.index(corpus)], _HISTORIES.items(), strict=True):
            losses: dict[int, list[float]] = {}
            for point in (point for record in records for point in record.get(history, ())):
                if point["loss"] is not None:
                    losses.setdefault(point["step"], []).append(point["loss"])
            curve = {step: fmean(values) for step, values in losses.items()}
            band = {step: (min(values), max(values)) for step, values in losses.items() if len(values) > 1}
            draw_curve(axes, curve, band, model, **findings.look(model), markevery=max(1, len(curve) // 8))
            label(axes, f"{corpus}: {title}", "step", "loss, nats per token")
            whole_ticks(axes)
    legend(figure)
    return figure


def _table(findings: Findings) -> Table:
    rows: list[list[Cell]] = []
    for corpus, model, records in _records(findings):
        losses = [record["held_out_loss"] for record in records]
        mean, first = fmean(losses), records[0]
        half = student(len(losses) - 1) * stdev(losses) / len(losses) ** 0.5 if len(losses) > 1 else None
        rows.append(
            [
                *(corpus, model, len(records)),
                Number(mean, None if half is None else (mean - half, mean + half), spec=".3f"),
                Number(fmean(record["held_out_perplexity"] for record in records), spec=",.1f"),
                first.get("settings", {}).get("max_steps"),
                Number(first["epochs"], spec=".2f") if "epochs" in first else None,
                first.get("parameters"),
            ]
        )
    return Table(
        "losses",
        "Held-out loss after training",
        "Lower is better. Brackets are 95% intervals over seeds alone, so one seed has none. Losses "
        "are on each run's own held-out text, and can be compared only under one corpus and one tokenizer.",
        ["Corpus", "Model", "Seeds", "Loss", "Perplexity", "Steps", "Epochs", "Parameters"],
        rows,
    )


@register_section(120)
def sections(findings: Findings) -> list[Section]:
    if not any(_records(findings)):
        return []
    reading = (
        "Lines are means over seeds, and shading is their range. In a study, variants share their starting "
        "weights and data order, so their lines move together. A held-out loss that still falls means that "
        "the model, and perhaps its well, had not settled; one that rises means overfitting."
    )
    return [Section("Training", [Chart("losses", "Loss curves", reading, _plot(findings)), _table(findings)])]
