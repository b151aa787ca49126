"""Checkpoints saved by a release give the same ids and logits in every later one. Never rewrite them."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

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

    encoding = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    for ids in ("input_ids", "paragraph_ids", "sentence_ids"):
        assert torch.equal(encoding[ids], expected[ids])
    for source in ("text", "random", "periodic"):
        indexing = "nested" if source == "periodic" and not is_converted else "running"
        model = AutoModelForCausalLM.from_pretrained(folder, paragraph_source=source, indexing=indexing)
        assert torch.equal(model.get_coordinates(encoding.input_ids), expected[f"{source}.coordinates"])
        logits = model(encoding.input_ids).logits[:, -4:]
        assert_close(logits, expected[f"{source}.logits"], atol=1e-4, rtol=0)
