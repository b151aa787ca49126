"""Results saved by a release open whole in every later one. Never rewrite the folders in tests/released."""

import json
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from hrope_hf.analysis import compare, load_results
from hrope_hf.report import write_report

FOLDER = Path(__file__).parent / "results-schema-1"


def assert_kept(old, new, arrays, place="results"):
    """Everything in the file is in what was read from it. A later release may add fields."""
    if isinstance(old, dict) and list(old) == ["array"]:
        assert new["values"] == arrays[old["array"]].ravel().tolist(), place
    elif isinstance(old, dict):
        for name, value in old.items():
            assert_kept(value, new[name], arrays, f"{place}.{name}")
    elif isinstance(old, list):
        for before, after in zip(old, new, strict=True):
            assert_kept(before, after, arrays, place)
    else:
        assert old == new, place


def test_a_result_of_every_analysis_opens_whole_and_is_reported(tmp_path):
    saved = json.loads((FOLDER / "results.json").read_text("utf-8"))
    arrays = load_file(FOLDER / saved.pop("sums_file"))
    del saved["schema_version"]
    results = load_results(FOLDER)
    assert_kept(saved, results.to_dict(), arrays)

    write_report(results, tmp_path)
    depth = saved["runs"][0]["results"]["depth"]["depth"]
    assert f"{abs(depth):.3f}" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(("name", "figure"), [("depth", "depth"), ("merge", "effect"), ("split", "effect")])
def test_the_saved_sums_give_the_saved_figures(name, figure):
    (result,) = load_results(FOLDER).select(name)
    assert compare(result, result).a == pytest.approx(getattr(result, figure), abs=1e-7)
