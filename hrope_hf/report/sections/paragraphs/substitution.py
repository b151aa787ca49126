"""Held-out loss under other paragraph ids."""

from matplotlib.figure import Figure

from hrope_hf.analysis.paragraphs.substitution import IDS, SubstitutionResult
from hrope_hf.report.blocks import Cell, Chart, Number, Section, Table, Verdict
from hrope_hf.report.drawing import draw_estimates, flow, label, look
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_plot, register_section
from hrope_hf.report.seeds import by_model, row_name
from hrope_hf.results.comparisons import average

_AXIS = "rise in loss, nats per token"


def _cost(result: SubstitutionResult, ids: str) -> Number:
    return Number(result.costs[ids], result.intervals.get(ids), spec="+.4f")


def _draw(titled: list[tuple[str, SubstitutionResult, dict]]) -> Figure:
    figure, panels = flow(len(titled), width=3.4 if len(titled) > 2 else 4.8, height=1.9, sharex=True)
    for (title, result, style), axes in zip(titled, panels, strict=True):
        draw_estimates(axes, [(ids, _cost(result, ids), style) for ids in result.costs if ids != result.own])
        label(axes, f"{title}against {result.own} ids", _AXIS)
        axes.tick_params(labelbottom=True)
        axes.locator_params(axis="x", nbins=3)
    return figure


@register_plot(SubstitutionResult)
def plot_substitution(result: SubstitutionResult) -> Figure:
    return _draw([("Loss ", result, look(0))])


@register_section(60, SubstitutionResult)
def sections(findings: Findings) -> list[Section]:
    verdicts: list[list[Cell]] = []
    losses: list[list[Cell]] = []
    drawn = []
    for (corpus, model), seeds in by_model(findings, SubstitutionResult).items():
        try:
            result = average(seeds)
        except ValueError as error:
            verdicts.append([corpus, model, Verdict(None), str(error), None])
            continue
        verdicts.append([corpus, model, Verdict(result.uses_channel), result.verdict, result.uncertainty])
        loss = Number(result.losses[result.own], reason=f"{result.own} ids", spec=".4f")
        losses.append(
            [
                corpus,
                model,
                loss,
                *(
                    None if ids == result.own or ids not in result.costs else _cost(result, ids)
                    for ids in IDS
                ),
            ]
        )
        if result.has_channel:
            drawn.append((f"{row_name(findings, corpus, model)}\n", result, findings.look(model)))
    if not verdicts:
        return []
    blocks: list[Table | Chart] = [
        Table(
            "channel use",
            "Is the paragraph channel used?",
            "A model that loses nothing under constant ids doesn't use it, whatever its attention shows.",
            ["Corpus", "Model", "Uses the channel", "Why", "Interval over"],
            verdicts,
        ),
        Table(
            "substitution",
            "Loss, and its rise under other ids",
            "In nats per predicted token, against the ids that the model is ordinarily given. Intervals are "
            "paired by document.",
            ["Corpus", "Model", "Own loss", *map(str.capitalize, IDS)],
            losses,
        ),
    ]
    reading = (
        "Only the paragraph coordinate is replaced. Right of zero, the model predicts worse. Periodic and "
        "random paragraphs are as long on average as true ones, and constant ids make the text one paragraph."
    )
    if drawn:
        blocks.insert(1, Chart("substitution", "The cost of other paragraph ids", reading, _draw(drawn)))
    return [Section("Substituted paragraph ids", blocks)]
