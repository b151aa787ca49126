"""How often each claim is made where the truth is known. With `-s` it prints docs/methods.md's rates."""

import numpy as np
import pytest
from planted import WELL, curved_trend, draw_labels
from scipy import special, stats

from hrope_hf.analysis import EditResult, SubstitutionResult, compare, estimate_depth
from hrope_hf.results.effects import SiteSums
from hrope_hf.results.origins import Origin

pytestmark = pytest.mark.slow

DRAWS = 200
# The number of documents, and the least and the most tokens in one.
TEXTS = {
    "12 documents": (12, 100, 160),
    "15 unequal documents": (15, 30, 200),
    "150 short documents": (150, 24, 40),
}
# The number of documents, the deviation of their log sizes, the seeds, and a seed's deviation.
STUDIES = {
    "10 documents": (10, 0, 1, 0),
    "15 unequal documents": (15, 1, 1, 0),
    "60 unequal documents": (60, 1, 1, 0),
    "2 close seeds": (30, 0.5, 2, 0.1),
    "2 distant seeds": (30, 0.5, 2, 0.6),
    "3 close seeds": (30, 0.5, 3, 0.1),
    "3 distant seeds": (30, 0.5, 3, 0.6),
}


def check(setting, claim, outcomes, least=0.0, most=1.0):
    """The rate lies between the bounds, as far as so many trials can tell."""
    trials, count = len(outcomes), int(np.sum(outcomes))
    print(f"\n{setting}: {claim} in {count / trials:.1%} of {trials} trials", end="")
    return stats.binom.ppf(0.005, trials, least) <= count <= stats.binom.ppf(0.995, trials, most)


def layouts(rng, text):
    documents, shortest, longest = TEXTS[text]
    return [draw_labels(rng, length) for length in rng.integers(shortest, longest, documents)]


def measure(rng, documents, curve, *, softmax):
    """Each document has its own fall with distance, and its own departure from `curve` at every k."""

    def maps():
        for name, labels in enumerate(documents):
            d = np.subtract.outer(*2 * [np.arange(len(labels))])
            k = np.subtract.outer(labels, labels).clip(0, 7)
            y = rng.normal(1, 0.03) * curved_trend(np.arange(len(d)))[d.clip(0)] + rng.normal(curve, 0.1)[k]
            y[d < 0] = -np.inf
            yield name, special.softmax(y, axis=1) if softmax else np.exp(y), labels

    return estimate_depth(maps(), max_displacement=4, draws=DRAWS)


def covers(interval, truth):
    return interval[0] <= truth <= interval[1]


@pytest.mark.parametrize("text", TEXTS)
def test_claims_about_a_curve(text):
    rng, rows = np.random.default_rng(0), []
    while len(rows) < (100 if "short" in text else 200):
        documents = layouts(rng, text)
        null = measure(rng, documents, 0 * WELL, softmax=True)
        if len(null.curve) < 3:
            continue
        twin = measure(rng, documents, 0 * WELL, softmax=True)
        # Unnormalised, so that the true curve is the planted one.
        deep, level = (measure(rng, documents, curve, softmax=False) for curve in (WELL, -0.3 * (WELL < 0)))
        rows.append(
            {
                "has_compression, falsely": null.has_compression,
                "has_well, falsely": bool(null.has_well),
                "has_well, on a level curve": bool(level.has_well),
                "a gap in depth, falsely": compare(null, twin, draws=DRAWS).excludes_zero,
                "the depth is covered": covers(deep.interval, WELL.min()),
                "the curve is covered": all(covers(bounds, WELL[k]) for k, bounds in deep.band.items()),
                "the gap to a level curve is covered": covers(
                    compare(deep, level, draws=DRAWS).interval, -0.2
                ),
                "compression is found": level.has_compression,
            }
        )
    bounds = {"covered": (0.95, 0.99), "found": (0.8, 1)}
    passed = {
        claim: check(text, claim, [row[claim] for row in rows], *bounds.get(claim.split()[-1], (0, 0.05)))
        for claim in rows[0]
    }
    assert all(passed.values()), passed


def seeds_of(rng, gap, documents, inequality, seeds, deviation):
    """Two models' sums. Much of a document's and of a seed's level is common to both, as in a real study."""
    counts = np.ceil(20 * rng.lognormal(0, inequality, documents)).astype(np.int64)
    shared = rng.normal(0, 3, documents) + rng.normal(0, 3, (seeds, 1))
    own = gap + rng.normal(0, 1, documents) + rng.normal(0, deviation, (seeds, 1))
    own = own + rng.normal(0, 0.3, own.shape)
    keys = np.arange(documents)
    return [
        [SiteSums(documents=keys, sums=row * counts, counts=counts) for row in means]
        for means in (shared + own, shared)
    ]


def gap_of(sides):
    results = [
        [
            EditResult(edit="merge", sums=(sums,), origins=(Origin(seed=seed),))
            for seed, sums in enumerate(side)
        ]
        for side in sides
    ]
    return compare(*results, draws=DRAWS)


def uses_channel(sides):
    seeds = [
        SubstitutionResult(sums=({"constant": constant, "true": true},), draws=DRAWS)
        for constant, true in zip(*sides, strict=True)
    ]
    return SubstitutionResult.mean_of(seeds).uses_channel


@pytest.mark.parametrize("study", STUDIES)
def test_claims_about_a_mean(study):
    rng, size = np.random.default_rng(0), STUDIES[study]
    nulls = [seeds_of(rng, 0, *size) for _ in range(500)]
    pilots = [gap_of(sides) for sides in nulls]
    # Each pilot's own `detectable` is planted in a fresh study of the same size.
    again = [gap_of(seeds_of(rng, pilot.detectable, *size)) for pilot in pilots]
    delivered = []
    for pilot in pilots[:80]:
        needed = pilot.needed(pilot.detectable / 2)
        larger = seeds_of(rng, needed.gap, needed.documents, size[1], needed.seeds or 1, size[3])
        delivered.append(gap_of(larger).interval[0] > 0)
    covered = [covers(gap.interval, pilot.detectable) for gap, pilot in zip(again, pilots, strict=True)]
    passed = [
        check(study, "a gap, falsely", [gap.excludes_zero for gap in pilots], most=0.05),
        check(study, "uses_channel, falsely", [uses_channel(sides) for sides in nulls], most=0.05),
        check(study, "the gap is covered", covered, 0.95, 0.99),
        check(study, "detectable is found", [gap.interval[0] > 0 for gap in again], 0.75, 0.85),
        check(study, "needed delivers", delivered, 0.75, 0.9),
    ]
    assert all(passed), passed
