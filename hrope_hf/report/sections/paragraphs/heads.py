"""Depth and effects by layer and head."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from hrope_hf.report.blocks import Cell, Chart, Number, Section, Table
from hrope_hf.report.drawing import colour_bar, draw_map, flow, label
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_section
from hrope_hf.results.effects import EditResult
from hrope_hf.results.estimates import HeadMap
from hrope_hf.results.paragraphs.depth import DepthResult

from .edits import edit_name


def _plot_maps(maps: Sequence[tuple[str, HeadMap]], quantity: str) -> Figure:
    """Each (title, [layer][head]) on one colour scale, centred on zero."""
    values = np.concatenate([np.array(heads, dtype=float).ravel() for _, heads in maps])
    reach = float(np.abs(values[np.isfinite(values)]).max(initial=1e-6))
    figure, panels = flow(len(maps), width=3.3 if len(maps) > 1 else 4.6, height=3)
    for axes, (title, heads) in zip(panels, maps, strict=True):
        image = draw_map(axes, heads, cmap="RdBu_r", vmin=-reach, vmax=reach, origin="lower")
        label(axes, title, "head", "layer")
    colour_bar(figure, image, panels, quantity)
    return figure


@register_section(90)
def sections(findings: Findings) -> list[Section]:
    measured = [
        (run, "depth", r.head_depths, r.layer_depths) for run, r in findings.each(DepthResult, "depth")
    ]
    measured += [(run, edit_name(r), r.head_effects, r.layer_effects) for run, r in findings.each(EditResult)]
    maps: dict[str, list[tuple[str, HeadMap]]] = {}
    rows: list[list[Cell]] = []
    for run, quantity, heads, layers in measured:
        if not heads:
            continue
        maps.setdefault(quantity, []).append((findings.title(run), heads))
        for layer, values in enumerate(heads):
            place: list[Cell] = [run.corpus, run.model, run.seed, quantity, layer]
            rows += [[*place, "all", Number(layers[layer])]] if layers else []
            rows += [[*place, head, Number(value)] for head, value in enumerate(values)]
    if not maps:
        return []
    reading = (
        "Each cell is one head: blue is below zero, red above, and grey not identifiable. The figures are "
        "pooled over documents and have no intervals. Heads of different runs don't correspond."
    )
    charts = [
        Chart(
            f"heads-{quantity}",
            f"{quantity.capitalize()} by layer and head",
            reading,
            _plot_maps(found, quantity),
        )
        for quantity, found in maps.items()
    ]
    table = Table(
        "heads",
        "Layers and heads as numbers",
        "The cells of the maps above, and each layer as a whole.",
        ["Corpus", "Model", "Seed", "Quantity", "Layer", "Head", "Value"],
        rows,
        folded=True,
    )
    return [Section("Layers and heads", [*charts, table])]
