"""The answer's words, on losses with a planted gap."""

from dataclasses import replace

import numpy as np
import pytest
from planted import planted_maps, well

from hrope_hf.analysis import CorpusRecord, LossResult, Results, Run, Skipped, estimate_depth
from hrope_hf.analysis.benefit.loss_sums import LossSums
from hrope_hf.report.answer import answers
from hrope_hf.report.findings import Findings
from hrope_hf.report.headlines import summary_text
from hrope_hf.report.page import render_page

DOCUMENTS, TOKENS = 40, 50


def loss(by_bin, seed, noise):
    """Documents differ much, alike for all models, and so do seeds. Only pairing can see a small gap."""
    shared = np.random.default_rng(0).normal(3, 0.5, (DOCUMENTS, 1, 1)) + 0.3 * seed
    own = np.random.default_rng([seed, int(1e4 * abs(by_bin[0])), noise]).normal(0, 0.02, (DOCUMENTS, 1, 1))
    nats = TOKENS * np.broadcast_to(shared + own + np.reshape(by_bin, (-1, 1)), (DOCUMENTS, len(by_bin), 3))
    sums = LossSums(documents=np.arange(DOCUMENTS), windows="", nats=nats, tokens=np.full(nats.shape, TOKENS))
    edges = (1, 64, 256)[: len(by_bin) + 1]
    return LossResult(context=edges[-1], trained_length=64, edges=edges, draws=200).from_sums([sums])


def study(models, seeds=(0, 1, 2), **settings):
    """`models` has each one's rise in loss, inside the trained length and past it."""
    runs = []
    for number, (model, (inside, past)) in enumerate(models.items()):
        variant, _, indexing = model.partition("-")
        record = {"settings": {"max_steps": 5, "indexing": indexing or None, **settings.get(variant, {})}}
        for seed in seeds:
            found = {"loss": loss([inside], seed, number), "loss_long": loss([inside, past], seed, number)}
            runs.append(
                Run(corpus="notes", model=model, variant=variant, seed=seed, training=record, results=found)
            )
    corpora = {"notes": CorpusRecord(data_hash="", documents=DOCUMENTS)}
    return Results(settings={"preset": "demo"}, corpora=corpora, runs=runs)


def verdicts(answer):
    return [finding.verdict for finding in answer.findings]


@pytest.mark.parametrize(
    ("hrope", "control", "conclusion", "expected"),
    [
        ((-0.1, -1), (0, 0), "Yes.", ["Yes", "Yes", "Yes"]),
        ((-0.1, 1), (-0.1, 0), "Partly.", ["Yes", "Not shown", "No"]),
        ((0.1, 0), (0.2, 0), "No.", ["No", "Yes", "Not shown"]),
        ((0, 0), (0, 0), "No benefit is shown.", ["Not shown"] * 3),
    ],
)
def test_the_words_follow_the_planted_gaps(hrope, control, conclusion, expected):
    [answer] = answers(Findings(study({"hrope_axial": hrope, "rand_axial": control, "flat": (0, 0)})))
    assert answer.conclusion.startswith(conclusion)
    assert verdicts(answer) == [*expected, "Can't tell", "Can't tell"]
    for finding in answer.findings[:3]:
        assert ("80% of the time" in finding.detail) == (finding.verdict == "Not shown")
    assert "--analyses substitute" in answer.findings[3].detail


def test_one_seed_settles_nothing_and_is_told_how_to_add_more():
    [answer] = answers(Findings(study({"hrope_axial": (-0.5, 0), "rand_axial": (0, 0), "flat": (0, 0)}, [4])))
    assert answer.conclusion.startswith("Not settled.")
    assert verdicts(answer)[:2] == ["Yes, on one seed"] * 2
    assert answer.next_steps[-1].endswith("--seeds 5 6")


def test_each_indexing_meets_its_own_control():
    models = {"hrope_axial": (0, 0), "rand_axial": (0.1, 0), "flat": (0, 0)}
    models |= {"hrope_axial-nested": (0, 0), "rand_axial-nested": (-0.1, 0)}
    found = answers(Findings(study(models)))
    assert {answer.model: verdicts(answer)[1] for answer in found} == {
        "hrope_axial": "Yes",
        "hrope_axial-nested": "No",
    }


@pytest.mark.parametrize(
    ("models", "settings", "cause"),
    [({}, {}, "--variants flat"), ({"flat": (0, 0)}, {"flat": {"max_steps": 1}}, "another max_steps")],
)
def test_no_fair_baseline_gives_no_answer(models, settings, cause):
    [answer] = answers(Findings(study({"hrope_axial": (-1, -1), **models}, **settings)))
    assert answer.conclusion.startswith("Can't tell")
    assert cause in answer.findings[0].detail


@pytest.mark.parametrize(
    ("model", "change", "cause"),
    [
        ("flat", {"start_hash": "other"}, "starting point"),
        ("flat", {"tuning": {"precision": "bfloat16"}}, "precision"),
        ("flat", {"data_hash": "other"}, "training text"),
        ("rand_axial", {"settings": {"ramp_to": 0.5}}, "ramp_to"),
    ],
)
def test_models_that_began_or_were_trained_otherwise_are_not_compared(model, change, cause):
    results = study(
        {"hrope_axial": (-1, -1), "rand_axial": (0, 0), "flat": (0, 0)}, hrope_axial={"ramp_to": 0.1}
    )
    for run in results.runs:
        run.training = {**run.training, **change} if run.model == model else run.training
    [answer] = answers(Findings(results))
    assert f"another {cause}" in answer.findings[model != "flat"].detail


def test_single_checkpoints_meet_the_baseline_of_their_own_seed():
    results = study({"hrope_axial": (0, 0), "flat": (0, 0)}, [0, 1])
    for run in results.runs:
        run.model, run.training = f"{run.model}/{run.seed}", {"settings": {"seed": run.seed}}
    for seed, answer in enumerate(answers(Findings(results))):
        assert f"against flat/{seed}'s" in answer.findings[0].detail


def test_a_small_gain_is_called_slight_and_keeps_its_digits():
    results = study({"hrope_axial": (0, 0), "rand_axial": (1, 0), "flat": (0, 0)})
    for ours, flat in zip(results.runs[:3], results.runs[6:], strict=True):
        [sums] = flat.results["loss"].sums
        ours.results["loss"] = flat.results["loss"].from_sums([replace(sums, nats=sums.nats - TOKENS * 4e-4)])
    [answer] = answers(Findings(results))
    assert answer.conclusion.startswith("Yes, slightly. The loss is 0.00040 nats")


def test_the_share_of_depth_that_needs_no_channel_and_a_rising_loss():
    results = study({"hrope_axial": (0, 0), "flat": (0, 0)}, [0])
    for run, scale, last in zip(results.runs, (1, 0.25), (2.5, 2.005), strict=True):
        maps = planted_maps(lambda k, d, scale=scale: scale * well(k, d), documents=24, noise=0.01)
        run.results |= {"depth_text": estimate_depth(maps, draws=50), "loss_long": Skipped(reason="Short.")}
        run.training["held_out_history"] = [
            {"step": 1, "loss": 3},
            {"step": 2, "loss": 2},
            {"step": 3, "loss": last},
        ]
    [answer] = answers(Findings(results))
    assert answer.findings[2].detail == "Short."
    assert "About 25% of the depth needs no channel" in answer.findings[4].detail
    assert answer.findings[5].detail == "hrope_axial's held-out loss rose from 2.000 at step 2 to 2.500."


def test_the_page_opens_with_the_answer_and_the_terminal_ends_with_it():
    results = study({"hrope_axial": (0.1, 0), "flat": (0, 0)}, [0, 1])
    [answer] = answers(Findings(results))
    results.runs[0].results["other"] = Skipped(reason="Short.")
    before, _, after = summary_text(results).partition("Does structure help on notes? (hrope_axial)\n")
    assert "Short." in before and after.startswith(answer.conclusion) and "\n\n" not in after
    header = render_page(results).partition("</header>")[0]
    assert answer.conclusion in header.replace("&#39;", "'")
