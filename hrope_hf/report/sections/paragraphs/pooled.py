"""Attention pooled by paragraph."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from hrope_hf.analysis.paragraphs.pooled import PooledResult
from hrope_hf.report.blocks import Cell, Chart, Number, Section, Table
from hrope_hf.report.drawing import colour_bar, draw_map, flow, label, say_missing
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import register_plot, register_section


def _plot_maps(models: Mapping[str, Sequence[PooledResult]]) -> Figure:
    """A panel for each title, with the mean of its seeds."""
    figure, panels = flow(len(models), width=3.3 if len(models) > 2 else 4.4, height=3.1)
    scale, image = PowerNorm(0.5, vmin=0, vmax=1), None
    for axes, (title, seeds) in zip(panels, models.items(), strict=True):
        label(axes, title, "key's paragraph", "query's paragraph")
        rows = min(len(seed.shares) for seed in seeds)
        if not rows:
            say_missing(axes, next(seed.reason for seed in seeds if seed.reason))
            continue
        shares = np.mean([np.c_[seed.first_token, seed.shares][:rows, : 1 + rows] for seed in seeds], axis=0)
        shares[np.triu_indices(rows, 2, 1 + rows)] = np.nan
        image = draw_map(axes, shares, cmap="Blues", norm=scale)
        axes.set_facecolor("white")
        axes.set_xticks(range(1 + rows), ["sink", *map(str, range(1, 1 + rows))])
        axes.set_yticks(range(rows), list(map(str, range(1, 1 + rows))))
    if image is not None:
        colour_bar(figure, image, panels, "share of attention")
    return figure


@register_plot(PooledResult)
def plot_pooled(result: PooledResult) -> Figure:
    return _plot_maps({"Attention pooled by paragraph": [result]})


@register_section(100, PooledResult)
def sections(findings: Findings) -> list[Section]:
    models: dict[str, list[PooledResult]] = {}
    rows: list[list[Cell]] = []
    for run, result in findings.each(PooledResult):
        title = f"{run.model}, {run.corpus}" if len(findings.corpora) > 1 else run.model
        models.setdefault(title, []).append(result)
        for query, shares in enumerate(result.shares):
            keys = [("sink", result.first_token[query]), *enumerate(shares[: query + 1], 1)]
            place: list[Cell] = [run.corpus, run.model, run.seed, query + 1]
            rows += [
                [*place, str(key), Number(share, spec=".3f"), result.documents[query]] for key, share in keys
            ]
    if not models:
        return []
    chart = Chart(
        "pooled",
        "Where each paragraph looks",
        "A row shows how one of the text's paragraphs, counted from the window's start, shares out its "
        "attention; the sink is the window's first token. Nearer and longer paragraphs get more under any "
        "encoding, so this is a picture of the model and no evidence of a well. Seeds are averaged.",
        _plot_maps(models),
    )
    columns = ["Corpus", "Model", "Seed", "Query's paragraph", "Key's paragraph", "Share", "Documents"]
    table = Table(
        "pooled", "The shares as numbers", "Each seed's cells of the maps above.", columns, rows, folded=True
    )
    return [Section("Attention by paragraph", [chart, table])]
