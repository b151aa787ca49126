"""The effects of merging two paragraphs and of splitting one."""

from matplotlib.figure import Figure

from hrope_hf.report.blocks import Cell, Chart, Number, Section, Table
from hrope_hf.report.drawing import draw_estimates, label, look, panels
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_plot, register_section
from hrope_hf.results.effects import EditResult

_AXIS = "change in log attention"


def edit_name(result: EditResult) -> str:
    level = "" if result.level == "paragraph" else f"{result.level} "
    return f"{'text-level' if result.method == 'text' else 'fake'} {level}{result.edit}"


def _effect(result: EditResult) -> Number:
    return Number(result.effect, result.interval, result.reason)


@register_plot(EditResult)
def plot_edit(result: EditResult) -> Figure:
    figure, grid = panels(height=1.4)
    draw_estimates(grid[0, 0], [(edit_name(result), _effect(result), look(0))])
    label(grid[0, 0], f"{result.sites:,} sites in {result.documents:,} documents", _AXIS)
    return figure


def _plot_edits(findings: Findings) -> Figure:
    """A panel for each kind of edit, so that text-level effects never share an axis with fake ones."""
    effects = findings.averaged(EditResult)
    names = list(dict.fromkeys(edit_name(result) for _, _, result in effects))
    most = max(sum(edit_name(result) == name for _, _, result in effects) for name in names)
    figure, grid = panels(-(-len(names) // 2), 2, height=1.1 + 0.3 * most)
    for name, axes in zip(names, grid.flat, strict=False):
        rows = [
            (
                f"{corpus}: {model}" if len(findings.corpora) > 1 else model,
                _effect(result),
                findings.look(model),
            )
            for corpus, model, result in effects
            if edit_name(result) == name
        ]
        draw_estimates(axes, rows)
        label(axes, name.capitalize(), _AXIS)
    for spare in grid.flat[len(names) :]:
        spare.remove()
    return figure


def edit_table(findings: Findings) -> Table:
    rows: list[list[Cell]] = [
        [
            *(corpus, model, edit_name(result), _effect(result), result.sites),
            "; ".join(
                f"{count:,} {cause.replace('_', ' ')}" for cause, count in result.skipped.items() if count
            ),
            result.uncertainty,
        ]
        for corpus, model, result in findings.averaged(EditResult)
    ]
    return Table(
        "edits",
        "Effects",
        "A fake edit changes the paragraph coordinate and no token, so a model without that channel gives "
        "exactly zero; a control is edited on its own labels. A text-level edit rewrites the separator, "
        "which changes tokens too: don't compare the two kinds.",
        ["Corpus", "Model", "Edit", "Effect", "Sites", "Sites skipped", "Interval over"],
        rows,
    )


@register_section(40, EditResult)
def sections(findings: Findings) -> list[Section]:
    if not findings.averaged(EditResult):
        return []
    reading = (
        "A merge joins two paragraphs and a split cuts one in two. Right of zero, the edit draws more "
        "attention across that place. If boundaries hold attention back, merges lie to the right and "
        "splits to the left."
    )
    chart = Chart("edits", "Attention across an edited boundary", reading, _plot_edits(findings))
    return [Section("Merge and split", [chart, edit_table(findings)])]
