"""The common changes are local: each test makes one from outside the package."""

import dataclasses
import sys
import typing
from importlib import import_module
from pathlib import Path

import pytest
import torch
from planted import varied_prose
from studies import TINY, write_corpus
from support import tiny_model

from hrope_hf import StudyConfig, plot, run_study
from hrope_hf.analysis import ANALYSES, load_results, register_analysis, run_analyses
from hrope_hf.analysis.subject.settings import Options, Settings
from hrope_hf.report.registry import PLOTS


@pytest.fixture
def own_analysis(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    module = import_module("own_analysis")
    yield module
    del ANALYSES["sink"], PLOTS[module.SinkResult], sys.modules["own_analysis"]


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_analysis_from_outside_reaches_a_study_s_report(own_analysis, tmp_path, workers):
    config = StudyConfig(
        **TINY,
        data={"notes": write_corpus(tmp_path / "notes")},
        out=tmp_path / "out",
        variants=["flat"],
        analyses=["sink"],
        options={"sink": {"queries": 5}},
        workers=workers,
    )
    (result,) = load_results(run_study(config)).select("sink")
    assert (type(result), len(result.shares)) == (own_analysis.SinkResult, 5)
    assert plot(result).axes[0].lines[0].get_ydata().tolist() == result.shares
    page = (config.out / "report.html").read_text("utf-8")
    assert result.describe() in page
    assert "sink, flat, notes, seed 0" in page
    assert "position" in (config.out / "figures" / "other-1.svg").read_text("utf-8")


def test_the_example_analysis_finds_uniform_attention(own_analysis, tokenizer):
    model = tiny_model(tokenizer)
    for layer in model.model.layers:
        torch.nn.init.zeros_(layer.self_attn.q_proj.weight)
    output = run_analyses(model, [varied_prose(0)], ["sink"], tokenizer=tokenizer, progress=False)
    assert output.results["sink"].shares == pytest.approx([1 / keys for keys in range(1, 17)])


def test_a_name_that_is_taken_is_refused():
    with pytest.raises(ValueError, match="already an analysis called 'depth'"):
        register_analysis("depth")(lambda subject: {})


def test_editors_are_told_of_every_setting():
    assert typing.get_type_hints(Options) == {
        field.name: field.type for field in dataclasses.fields(Settings)
    }
