"""Checkpoints saved by a release give the same ids and logits in every later one. Never rewrite them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from hrope_hf import HRopeTokenizer, TrainConfig, train
from hrope_hf.training.resuming import saved_tokenizer

FORMAT_1 = Path(__file__).parent / "checkpoint-format-1"


@pytest.mark.parametrize("name", ["from-scratch", "learned", "converted-axial", "converted-exact"])
@pytest.mark.parametrize("saved_again", [False, True])
def test_a_released_checkpoint_gives_its_ids_and_logits(name, saved_again, tmp_path):
    folder = FORMAT_1 / name
    expected, text = load_file(folder / "expected.safetensors"), (folder / "text.txt").read_text("utf-8")
    is_converted = json.loads((folder / "config.json").read_bytes())["conversion"]
    if saved_again:
        for loader in (AutoTokenizer, AutoModelForCausalLM):
            loader.from_pretrained(folder).save_pretrained(tmp_path)
        folder = tmp_path
        assert json.loads((folder / "config.json").read_bytes())["format_version"] == 2

    encoding = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    for ids in ("input_ids", "paragraph_ids", "sentence_ids"):
        assert torch.equal(encoding[ids], expected[ids])
    for source in ("text", "random", "periodic"):
        indexing = "nested" if source == "periodic" and not is_converted else "running"
        model = AutoModelForCausalLM.from_pretrained(folder, paragraph_source=source, indexing=indexing)
        assert torch.equal(model.get_coordinates(encoding.input_ids), expected[f"{source}.coordinates"])
        logits = model(encoding.input_ids).logits[:, -4:]
        assert_close(logits, expected[f"{source}.logits"], atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:The added tokens")
def test_a_released_checkpoint_keeps_its_rules(tmp_path):
    folder, text = FORMAT_1 / "from-scratch", "Sie wohnt im 2. Stock. Er nicht."
    released = AutoTokenizer.from_pretrained(folder)
    assert HRopeTokenizer.wrap(released, "lines")(text).sentence_ids[-1] == 1  # today's rules know ordinals

    grown = HRopeTokenizer.wrap(folder)
    grown.add_tokens(["Unseen"])
    documents = [f"{text} {number}\n\n" * 4 for number in range(20)]
    settings = {"max_steps": 1, "context": 48, "batch_size": 2}
    tuned = train(TrainConfig(data=documents, out=tmp_path / "tuned", from_checkpoint=folder, **settings))
    shutil.copytree(folder, tmp_path / "stopped" / "checkpoint-1")
    resumed = saved_tokenizer(tmp_path / "stopped")
    for tokenizer in (HRopeTokenizer.wrap(released), grown, AutoTokenizer.from_pretrained(tuned), resumed):
        assert tokenizer(text).sentence_ids[-1] == 2

    model = AutoModelForCausalLM.from_pretrained(tuned)
    input_ids = released(text, return_tensors="pt").input_ids
    assert model.get_coordinates(input_ids)[0, -1, 1] == 2
    model.load_state_dict(AutoModelForCausalLM.from_pretrained(folder).state_dict())
    assert model.get_coordinates(input_ids)[0, -1, 1] == 2
