"""Tables and figures of single results, on the released file, which has one of every early kind."""

from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from hrope_hf import plot
from hrope_hf.analysis import DepthResult, compare, load_results

RESULTS = load_results(Path(__file__).parents[1] / "released" / "results-schema-1")
NAMED = RESULTS.runs[0].results | RESULTS.corpora["notes"].results


def cells(frame, figure, *columns):
    return [tuple(row) for row in frame[frame.figure == figure][list(columns)].itertuples(index=False)]


def test_a_frame_sets_each_figure_beside_its_own_interval():
    depth, curvature, costs = NAMED["depth"], NAMED["curvature"], NAMED["substitute"]
    frame = depth.to_frame()
    assert cells(frame, "depth", "value", "low", "high") == [(depth.depth, *depth.interval)]
    assert cells(frame, "curve", "key1", "value", "low", "high") == [
        (k, u, *depth.band[k]) for k, u in depth.curve.items()
    ]
    assert cells(frame, "head_depths", "key1", "key2", "value")[2] == (1, 0, depth.head_depths[1][0])
    frame, share = curvature.to_frame(), curvature.turn_shares["attention"]
    assert cells(frame, "mean_angle", "low", "high") == [curvature.intervals["mean_angle"]]
    assert cells(frame, "turn_shares", "key1", "value", "low")[0] == (
        "attention",
        share.value,
        share.interval[0],
    )
    assert cells(costs.to_frame(), "costs", "key1", "high")[-1] == (
        "constant",
        costs.intervals["constant"][1],
    )
    assert cells(compare(depth, depth).to_frame(), "gap", "value") == [(0,)]


def test_a_missing_figure_has_its_reason():
    [(value, reason)] = cells(DepthResult(reason="too little").to_frame(), "depth", "value", "reason")
    assert (np.isnan(value), reason) == (True, "too little")


def test_a_study_s_frame_has_every_result_and_no_interval_by_itself():
    frame = RESULTS.to_frame()
    assert set(frame.analysis) == set(NAMED)
    assert cells(frame[frame.analysis == "merge"], "effect", "corpus", "model", "seed", "value") == [
        ("notes", "hrope_axial", 0, NAMED["merge"].effect)
    ]
    assert not frame.figure.str.contains(r"interval|band$|sums|samples").any()


@pytest.mark.parametrize("name", NAMED)
def test_every_result_is_drawn_inside_the_given_axes(name):
    figure = Figure()
    left, right = figure.subplots(1, 2)
    left.plot([0, 1], label="mine")
    edge = right.get_position().x0
    assert plot(NAMED[name], ax=right) is figure
    drawn, alone = figure.axes[1:], plot(NAMED[name]).axes
    assert [axes.get_title("left").split() for axes in drawn] == [
        axes.get_title("left").split() for axes in alone
    ]
    assert min(axes.get_position().x0 for axes in drawn) >= edge - 1e-9
    legends = [text.get_text() for axes in drawn if axes.get_legend() for text in axes.get_legend().texts]
    assert (len(left.lines), figure.legends, "mine" in legends) == (1, [], False)


def test_one_panel_is_drawn_on_the_axes_themselves():
    axes = Figure().subplots()
    plot(NAMED["depth"], ax=axes)
    assert axes.lines[0].get_ydata().tolist() == list(NAMED["depth"].curve.values())
