"""The arithmetic of paths, against closed forms."""

import numpy as np
import pytest
import torch

from hrope_hf.analysis.paths.geometry import measure_deflection, measure_shape, null_angle_share, null_ratios


def path(*steps):
    """One token's states, from the point (1, 1, ...)."""
    steps = torch.tensor(np.array(steps), dtype=torch.float32)
    return list(torch.cat([torch.ones_like(steps[:1]), steps]).cumsum(0)[:, None])


def test_a_straight_path_never_turns_and_is_as_long_as_its_chord():
    shape = measure_shape(path([1, 2, 2], [2, 4, 4], [0.5, 1, 1]))
    assert shape.angles[:, 0] == pytest.approx([0, 0], abs=0.03)
    assert shape.lengths[:, 0] == pytest.approx([3, 6, 1.5])
    assert shape.ratios == pytest.approx([1])


def test_a_right_angled_path():
    shape = measure_shape(path([3, 0, 0], [0, 4, 0], [0, 0, 12]))
    assert shape.angles[:, 0] == pytest.approx([90, 90])
    assert shape.ratios == pytest.approx([19 / 13])


def test_a_step_of_zero_length_leaves_only_its_own_angles_undefined():
    shape = measure_shape(path([1, 0], [0, 0], [1, 0], [1, 1]))
    assert np.isnan(shape.angles[:2]).all() and shape.angles[2] == pytest.approx([45])
    assert shape.ratios == pytest.approx([(2 + 2**0.5) / 10**0.5])


def test_a_path_that_returns_to_its_start_has_no_ratio():
    shape = measure_shape(path([1, 0], [-1, 0]))
    assert shape.angles[0] == pytest.approx([180]) and np.isnan(shape.ratios).all()


def test_a_part_along_the_last_step_has_no_share_in_the_turn():
    def part(*second):
        return [torch.zeros(1, 3), torch.tensor([second], dtype=torch.float32)]

    parts = [part(5, 0, 0), part(-2, 3, 0), part(1, 0, 4)]
    shares = measure_shape(path([2, 0, 0], [4, 3, 4]), parts).turn_shares
    assert shares.ravel() == pytest.approx([0, 9 / 25, 16 / 25])
    assert np.isnan(measure_shape(path([2, 0, 0], [5, 0, 0]), parts[:1]).turn_shares).all()


def test_the_null_ratio_is_close_to_its_formula_in_many_dimensions():
    lengths = np.random.default_rng(0).uniform(0.2, 3, (12, 200))
    ratios = null_ratios(lengths, 768, 1000, np.random.default_rng(1))
    assert ratios == pytest.approx(lengths.sum(0) / np.sqrt((lengths**2).sum(0)), rel=0.005)


def test_the_null_equals_real_random_walks_where_the_formula_fails():
    lengths, generator = np.array([1.0, 2, 1, 3]), np.random.default_rng(0)
    directions = generator.normal(size=(4, 40_000, 5))
    steps = lengths[:, None, None] * directions / np.linalg.norm(directions, axis=-1, keepdims=True)
    walks = measure_shape(list(torch.tensor(np.concatenate([0 * steps[:1], steps]).cumsum(0))))
    assert walks.ratios.mean() > 1.08 * lengths.sum() / np.linalg.norm(lengths)
    assert null_ratios(lengths[:, None], 5, 40_000, generator)[0] == pytest.approx(
        walks.ratios.mean(), rel=0.01
    )
    for share in ((walks.angles < 80).mean(), (walks.angles > 100).mean()):
        assert null_angle_share(5) == pytest.approx(share, abs=0.005)
    assert null_angle_share(2) == pytest.approx(80 / 180)


def test_the_four_measures_of_deflection():
    straight, bent = path([1, 0], [1, 0]), path([1, 0], [0, 2])
    measures = {name: values.ravel() for name, values in measure_deflection(straight, bent).items()}
    assert measures["final_separation"] == pytest.approx([1 - 9 / 130**0.5])  # (3, 1) and (2, 3)
    assert measures["layerwise_separation"] == pytest.approx([5**0.5 / 3])
    assert measures["curvature_divergence"] == pytest.approx([0.5])
    assert measures["angle_gap"] == pytest.approx([90])
    assert not any(values.any() for values in measure_deflection(bent, bent).values())


def test_states_that_are_not_finite_are_refused():
    with pytest.raises(ValueError, match="NaN or infinity"):
        measure_shape(path([1, 0], [np.inf, 0]))
