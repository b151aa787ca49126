import numpy as np
import pytest
from planted import planted_maps, well
from scipy import stats

from hrope_hf.analysis import (
    EditResult,
    Results,
    Run,
    average,
    compare,
    estimate_depth,
    spread,
    summarize,
)
from hrope_hf.results.effects import SiteSums, effect_from_sums


def depth(scale=1.0, *, shift=0.0, baseline="same_paragraph", **maps):
    """A well of depth -0.5 * scale."""
    maps = planted_maps(lambda k, d: scale * well(k, d), **{"documents": 30, "noise": 0, **maps})
    shifted = ((name, a * np.exp(shift * (ids[:, None] != ids)), ids) for name, a, ids in maps)
    return estimate_depth(shifted, baseline=baseline, draws=200)


def effect(means, counts):
    sums = SiteSums(documents=np.arange(len(counts)), sums=means * counts, counts=counts)
    return effect_from_sums(EditResult(edit="merge"), [sums])


def test_a_gap_is_paired_on_the_same_draws():
    a, b = depth(jitter=0.5), depth(jitter=0.5, shift=0.02)
    gap = compare(a, b)
    assert np.ptp(a.interval) > 0.1
    assert gap.interval == pytest.approx((-0.02, -0.02), abs=1e-4)
    assert gap.excludes_zero and gap.uncertainty == "documents only"
    assert (gap.a, gap.b) == pytest.approx((a.depth, b.depth))
    assert compare(a, a).interval == (0, 0)


def test_a_gap_uses_only_the_displacements_that_both_report():
    def falling(cap):
        maps = planted_maps(lambda k, d: -0.1 * k, noise=0)
        # Pairs further apart than the cap get no attention, and so are not measured.
        return estimate_depth(((n, a * (ids[:, None] - ids <= cap), ids) for n, a, ids in maps), draws=20)

    a, b = falling(6), falling(3)
    assert (a.depth, b.depth) == pytest.approx((-0.6, -0.3), abs=1e-4)
    assert compare(a, b).displacements == (1, 2, 3)
    assert compare(a, b).gap == pytest.approx(0, abs=1e-4)


def test_unlike_results_are_refused():
    a = depth()
    with pytest.raises(ValueError, match="different documents"):
        compare(a, depth(seed=1))
    with pytest.raises(ValueError, match="differ in baseline"):
        compare(a, depth(baseline="linear"))
    with pytest.raises(ValueError, match="same analysis"):
        compare(a, effect(np.ones(30), np.ones(30, int)))
    with pytest.raises(ValueError, match="Expected a depth"):
        compare(a, [])


def test_a_gap_from_too_little_data_is_not_identifiable():
    gap = compare(depth(documents=5), depth(0.5, documents=5))
    assert gap.gap is gap.interval is gap.excludes_zero is None
    assert "5 documents" in gap.reason


def test_seeds_alone_give_students_interval():
    seeds = [depth(scale) for scale in (0.8, 1.0, 1.3)]
    values = [-0.4, -0.5, -0.65]
    expected = tuple(stats.ttest_1samp(values, 0).confidence_interval())
    mean = average(seeds)
    assert mean.seed_depths == pytest.approx(values, abs=1e-4)
    assert mean.interval == pytest.approx(expected, abs=1e-3)
    assert np.ptp(mean.band[3]) >= np.ptp(expected) - 1e-3
    assert mean.uncertainty == "documents and seeds"
    assert mean.floor[3] == pytest.approx(np.mean([seed.floor[3] for seed in seeds]))

    others = [depth(scale) for scale in (0.3, 0.4)]
    welch = stats.ttest_ind(values, [-0.15, -0.2], equal_var=False).confidence_interval()
    assert compare(seeds, others).interval == pytest.approx(tuple(welch), abs=1e-3)
    assert compare(mean, average(others)) == compare(seeds, others)


def test_equal_seeds_add_nothing_to_the_documents_interval():
    one = depth(jitter=0.5)
    assert average([one, one]).interval == pytest.approx(one.interval)


def test_sites_weigh_equally_and_documents_are_resampled():
    rng = np.random.default_rng(0)
    means, counts = rng.normal(size=400), rng.integers(0, 9, size=400)
    result = effect(means, counts)
    assert result.effect == pytest.approx(np.repeat(means, counts).mean())
    error = np.linalg.norm(counts * (means - result.effect)) / counts.sum()
    assert np.ptp(result.interval) == pytest.approx(2 * 1.96 * error, rel=0.08)
    assert compare(result, effect(means - 1, counts)).interval == pytest.approx((1, 1))
    assert average([result, effect(means - 1, counts)]).effect == pytest.approx(result.effect - 0.5)
    assert effect(means[:9], counts[:9]).effect is None


@pytest.fixture(scope="module")
def study():
    scales = {"hrope_axial": (1.6, 1.0, 0.6), "rand_axial": (0.4, 0.5, 0.6)}
    return {
        model: {f"corpus{index}": depth(scale, seed=index, noise=0.3) for index, scale in enumerate(row)}
        for model, row in scales.items()
    }


def test_spread_across_corpora(study):
    result = spread(study["hrope_axial"], study["rand_axial"], draws=200)
    assert (result.spread, result.other_spread, result.difference) == pytest.approx((0.5, 0.1, 0.4), abs=0.03)
    assert 0.3 < result.difference_interval[0] < result.difference < result.difference_interval[1] < 0.5
    assert spread(study["hrope_axial"], study["hrope_axial"], draws=200).difference_interval == (0, 0)
    assert "two corpora" in spread({"one": study["hrope_axial"]["corpus0"]}).reason


def test_summary_groups_seeds_and_sets_hrope_against_its_control(study):
    runs = [
        Run(corpus=corpus, model=model, variant=model, seed=seed, results={"depth": result})
        for model in ("rand_axial", "hrope_axial")
        for corpus, result in study[model].items()
        for seed in (0, 1)
    ]
    runs.append(Run(corpus="corpus0", model="hrope_axial", step=10, results={"depth": depth(0.1)}))
    results = Results(runs=runs)
    summary = summarize(results)
    assert summary.averages["corpus0"]["hrope_axial"]["depth"].seed_depths == pytest.approx(
        [study["hrope_axial"]["corpus0"].depth] * 2
    )
    assert {(gap.a, gap.b) for gap in summary.gaps} == {("hrope_axial", "rand_axial")}
    assert [gap.result.gap for gap in summary.gaps] == pytest.approx([-0.6, -0.25, 0], abs=0.01)
    assert [entry.result.difference for entry in summary.spreads] == pytest.approx([0.4], abs=0.03)
    assert len(results.select("depth", corpus="corpus0", model="hrope_axial")) == 2
    with pytest.raises(ValueError, match="one corpus and one model"):
        results.select("depth", model="hrope_axial")
