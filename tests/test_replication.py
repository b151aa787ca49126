"""The replication's arithmetic against the package's, its verdicts, and the files that it generated."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from planted import planted_maps, well
from studies import TINY, write_corpus
from support import VARIANTS
from transformers import AutoModelForCausalLM, AutoTokenizer

from hrope_hf import StudyConfig, analysis, load_corpus, run_study
from hrope_hf.analysis import CorpusRecord, DepthResult, Results, Run
from replication import contrasts, findings, losses, verdicts
from replication.arms import ARMS, CORPORA, PAIR, Arm, run_arm
from replication.cards import CARDS
from replication.cells import estimate, number
from replication.page import load_arms, page_texts
from replication.saved import RESULTS, draw_seed, load_arm, save_arm
from replication.verdicts import NOT_REPRODUCED, REPRODUCED, UNRESOLVED


def saved(study, corpus, folder):
    arm = Arm("group/model", corpus)
    save_arm(arm, study, folder)
    return load_arm(arm, folder)


@pytest.fixture
def planted(tmp_path_factory):
    def make(corpus, *scales):
        """A seed for each scale, with a well of depth -0.5 * scale: in full, and as saved."""
        seeds = [
            analysis.estimate_depth(
                planted_maps(lambda k, d, s=scale: s * well(k, d), documents=30, jitter=0.5, seed=len(corpus))
            )
            for scale in scales
        ]
        runs = [
            Run(corpus=corpus, model="model", seed=n, results={"depth": seed}) for n, seed in enumerate(seeds)
        ]
        study = Results(
            corpora={corpus: CorpusRecord(data_hash=corpus, documents=30)},
            runs=runs,
            seeds=list(range(len(runs))),
        )
        return study.select("depth"), saved(study, corpus, tmp_path_factory.mktemp("arm"))

    return make


def test_gaps_and_spreads_from_saved_draws_equal_those_from_the_sums(planted):
    a = {corpus: planted(corpus, 1 + index, 1.1 + index) for index, corpus in enumerate(CORPORA)}
    b = {corpus: planted(corpus, 0.5, 0.7) for corpus in CORPORA}
    for corpus in CORPORA:
        gap = contrasts.depth_gap(a[corpus][1], b[corpus][1])
        expected = analysis.compare(a[corpus][0], b[corpus][0], seed=draw_seed(corpus))
        assert (gap.gap, *gap.interval) == pytest.approx((expected.gap, *expected.interval), abs=1e-5)

    spread = contrasts.depth_spread({corpus: (a[corpus][1], b[corpus][1]) for corpus in CORPORA})
    expected = analysis.spread(*({corpus: side[corpus][0] for corpus in CORPORA} for side in (a, b)))
    assert spread.difference == pytest.approx(expected.difference, abs=1e-5)
    assert spread.difference_interval == pytest.approx(expected.difference_interval, abs=1e-5)

    with pytest.raises(ValueError, match="different documents"):
        contrasts.depth_gap(a["code"][1], b["web"][1])


def test_each_seed_keeps_its_vertex(planted):
    seeds, arm = planted("code", 1, 2, -1)
    assert arm.vertices == pytest.approx([seed.vertex_depth for seed in seeds], abs=1e-5)
    assert [depth is None for depth in arm.vertices] == [False, False, True]


def test_shuffles_and_losses_survive_saving(tmp_path):
    data = {"code": write_corpus(tmp_path / "corpus")}
    settings = {**TINY, "variants": list(PAIR), "analyses": ["loss", "shuffle", "substitute"]}
    config = StudyConfig(**settings, data=data, out=tmp_path / "study")
    study = analysis.load_results(run_study(config))
    a, b = (
        saved(replace(study, runs=[run], seeds=[run.seed]), "code", tmp_path / run.model)
        for run in study.runs
    )
    first, second = (run.results for run in study.runs)

    gap = contrasts.shuffle_gap(a, b)
    expected = analysis.compare_shuffles(first["shuffle_text"], second["shuffle_text"])
    assert (gap.gap, *gap.interval) == pytest.approx((expected.gap, *expected.interval), abs=1e-7)
    assert estimate(a["shuffle"]) == number(first["shuffle"].change, first["shuffle"].interval)

    ours, control = first["substitute"].losses, second["substitute"].losses
    assert contrasts.loss_gap(a, b).gap == pytest.approx(ours["true"] - control["random"], abs=1e-9)
    assert contrasts.loss_gap(a, b, "true").gap == pytest.approx(ours["true"] - control["true"], abs=1e-9)
    step = contrasts.loss_step(a, "random", "constant")
    assert step.value == pytest.approx(ours["constant"] - ours["random"], abs=1e-9)

    assert losses.each_seed(a["loss"]) == f"{first['loss'].loss:.3f}"
    arms = {"code/a": a, "code/b": b}
    assert losses.gap(arms, "code", "a", "b") == analysis.compare(first["loss"], second["loss"])
    ours, control = first["loss_long"], second["loss_long"]
    past = ours.part("past").loss - control.part("past").loss
    assert losses.gap(arms, "code", "a", "b", past=True).gap == pytest.approx(past, abs=1e-9)
    by_position = {start: gap.gap for start, gap in losses.gaps_by_position(a, b).items()}
    expected = {start: x.value - control.by_position[start].value for start, x in ours.by_position.items()}
    assert len(expected) > 2 and by_position == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("interval", "figure", "verdict"),
    [
        ((-0.2, -0.1), -0.5, REPRODUCED),
        ((0.1, 0.2), None, NOT_REPRODUCED),
        ((-0.1, 0.1), -0.5, NOT_REPRODUCED),
        ((-0.6, 0.1), -0.5, UNRESOLVED),
        ((-0.1, 0.1), None, UNRESOLVED),
        (None, -0.5, UNRESOLVED),
    ],
)
def test_verdicts_on_a_negative_effect(interval, figure, verdict):
    assert verdicts.of_sign(interval, -1, figure) == verdict


def test_verdicts_on_no_effect_and_on_wells():
    found = [verdicts.of_no_effect(bounds, (-1, 1)) for bounds in ((-0.5, 0.5), (-2, 0.5), (0.1, 0.5))]
    assert found == [REPRODUCED, UNRESOLVED, NOT_REPRODUCED]

    def well_verdict(values, **fields):
        return verdicts.of_well(DepthResult(matched_curve=dict(enumerate(values, 1)), **fields), range(2, 4))

    assert well_verdict([-1, -2, -1], has_well=True, rebound=1) == REPRODUCED
    assert well_verdict([-1, -2, -3, -4, -1], has_well=True, rebound=3) == NOT_REPRODUCED
    assert well_verdict([-1, -2, -3, -4], has_well=False) == NOT_REPRODUCED
    assert well_verdict([-1, -2, -3], has_well=False) == UNRESOLVED
    assert well_verdict([-1, -2, -2, -1.9], has_well=False, rebound=0.1) == UNRESOLVED


def test_a_compression_row_shows_the_point_that_decides_it():
    band = {1: (-0.3, -0.1), 2: (-0.9, 0.1)}
    for has_compression, k, verdict in ((True, 1, REPRODUCED), (False, 2, UNRESOLVED)):
        depth = SimpleNamespace(band=band, has_compression=has_compression)
        assert (verdicts.deciding_point(depth), verdicts.of_compression(depth, -0.8)) == (k, verdict)


def test_a_finding_words_each_side_of_zero():
    intervals = {"code": (-2, -1), "wikitext2": (-1, 1), "web": None}
    assert (
        findings.sides(intervals, "lower", "higher")
        == "lower on Code; not shown to differ on WikiText-2 and Web"
    )
    assert findings.sides(dict.fromkeys(CORPORA, (1, 2)), "lower", "higher") == "higher on every corpus"
    assert findings.sides(dict.fromkeys(CORPORA), "lower", "higher") == "not shown to differ on any corpus"


def test_an_arm_that_measures_another_names_the_missing_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"seed-0\. Run the arm that trains it first"):
        run_arm(ARMS["smollm2/rand_axial-true-ids"], tmp_path, tmp_path)


def test_the_page_and_the_readme_show_the_saved_results():
    for path, text in page_texts(load_arms()).items():
        assert path.read_text("utf-8") == text, f"{path.name} is stale. Run python -m replication --page."


def test_saved_results_hold_no_local_path():
    files = [*RESULTS.rglob("*.json"), *CARDS.rglob("*.md"), *CARDS.rglob("training.json")]
    assert len(files) >= len(ARMS) + len(VARIANTS)
    assert [path for path in files if re.search(r'["`\s=]/\w+/', path.read_text("utf-8"))] == []


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_has_an_arm_on_code_and_a_listed_card(variant):
    assert f"code/{variant}" in ARMS
    card = (CARDS / f"{variant}.md").read_text("utf-8")
    assert "not on the Hub" in card and f"--variants {variant} " in card
    assert f"({variant}.md)" in (CARDS / "README.md").read_text("utf-8")


@pytest.mark.parametrize("variant", PAIR)
def test_the_kept_checkpoints_load_and_have_learned_code(variant):
    folder = CARDS / "checkpoints" / variant
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert model.config.variant_name == variant
    texts = load_corpus("python-stdlib", "validation", max_documents=8)["text"]
    rows = [tokenizer(text, truncation=True, max_length=512, return_tensors="pt") for text in texts]
    loss = np.mean([model(**row, labels=row.input_ids).loss.item() for row in rows])
    # The library's text differs between Python versions. An untrained model would be off by four nats.
    assert loss == pytest.approx(json.loads((folder / "training.json").read_text())["held_out_loss"], abs=1)


def test_the_kept_checkpoints_are_small_and_carry_no_code():
    files = [path for path in (CARDS / "checkpoints").rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".py", ".safetensors"}
    assert all(path.read_text().count("\n") == 1 for path in files if path.suffix == ".py")
    assert sum(path.stat().st_size for path in files) <= 12e6
