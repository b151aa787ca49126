"""The figures of docs/results.md."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hrope_hf.analysis import DepthResult
from hrope_hf.report.drawing import MUTED, draw_curve, label, legend, look, panels, whole_ticks

from .arms import CORPORA, PAIR, TOP_FREQUENCIES
from .cells import CORPUS_NAMES
from .claims import Arms

_X = "paragraphs apart, k"


def curves(arms: Arms) -> Figure:
    figure, grid = panels(2, len(CORPORA), width=3.3, height=2.6, sharex=True, sharey=True)
    for row, (name, labels) in zip(
        grid, (("depth", "own labels"), ("depth_text", "the text's")), strict=True
    ):
        for axes, corpus in zip(row, CORPORA, strict=True):
            models = PAIR if name == "depth" else (*PAIR, "flat")
            _draw(axes, {model: arms[f"{corpus}/{model}"][name] for model in models})
            x, y = _X * (name != "depth"), "U(k)" * (axes is row[0])
            label(axes, f"{CORPUS_NAMES[corpus]}, {labels}", x, y)
    legend(figure)
    return figure


def sweep(arms: Arms) -> Figure:
    figure, grid = panels(1, 2, height=3, sharey=True)
    depths = {f"{top} rad": arms[f"sweep/top-{top}"]["depth"] for top in TOP_FREQUENCIES}
    _draw(grid[0, 0], depths)
    _draw(grid[0, 1], depths, matched=True)
    label(grid[0, 0], "The curve", _X, "U(k)")
    label(grid[0, 1], "At matched distances", _X)
    legend(figure)
    return figure


def _draw(axes: Axes, depths: Mapping[str, DepthResult], *, matched: bool = False) -> None:
    axes.axhline(0, color=MUTED, linewidth=1)
    for index, (name, depth) in enumerate(depths.items()):
        curve, band = (depth.matched_curve, depth.matched_band) if matched else (depth.curve, depth.band)
        draw_curve(axes, curve, band, name, **look(index))
    whole_ticks(axes)
