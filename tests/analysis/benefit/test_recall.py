import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from planted import varied_prose
from support import tiny_model

from hrope_hf.analysis import Result, Skipped, average, compare, recall, run_analyses

QUIET = {"progress": False, "draws": 200, "max_windows_per_document": 1}
TEXTS = [varied_prose(seed, words=160) for seed in range(12)]


def copier(tokenizer, memory):
    """A model that is sure of what followed its last four tokens within `memory`, and else uniform."""
    model, seen = tiny_model(tokenizer, seed=memory, max_position_embeddings=64), SimpleNamespace()
    model.lm_head = torch.nn.Linear(len(tokenizer), len(tokenizer), bias=False)
    torch.nn.init.eye_(model.lm_head.weight)

    def copy(module, args, output):
        tokens, logits = seen.tokens, torch.zeros(1, len(seen.tokens), len(tokenizer))
        for at in range(4, len(tokens)):
            found = range(max(3, at - memory), at)
            if found := [old for old in found if tokens[old - 3 : old + 1] == tokens[at - 3 : at + 1]]:
                logits[0, at, tokens[found[0] + 1]] = 1
        return logits

    model.model.embed_tokens.register_forward_pre_hook(
        lambda _, args: vars(seen).update(tokens=args[0][0].tolist())
    )
    model.model.norm.register_forward_hook(copy)
    return model


def test_a_planted_memory_is_found_and_compared(tokenizer):
    short, long = (
        recall(copier(tokenizer, n), TEXTS, tokenizer=tokenizer, context=128, **QUIET) for n in (64, 128)
    )
    assert (short.distances, short.trained_length) == ((32, 64, 108), 64)
    uniform, copied = math.log(len(tokenizer)), math.log(len(tokenizer) - 1 + math.e) - 1
    assert [found.value for found in short.by_distance.values()] == pytest.approx(
        [copied, copied, uniform], abs=0.1
    )
    assert [found.value for found in short.baseline.values()] == pytest.approx([uniform] * 3, abs=0.1)
    assert short.saved[32].value == pytest.approx(short.baseline[32].value - short.by_distance[32].value)
    assert compare(long.part(108), short.part(108)).interval[1] < -0.8
    assert average([short, long]).loss == pytest.approx((short.loss + long.loss) / 2)
    assert Result.from_dict(short.to_dict()) == short
    with pytest.raises(ValueError, match="differ in distances"):
        compare(long.part(32), short)


@pytest.mark.parametrize("own", [False, True])
def test_the_model_reads_the_same_run_twice_under_the_new_texts_ids(tokenizer, own):
    model, calls = tiny_model(tokenizer), []
    hook = model.register_forward_pre_hook(lambda _, args, inputs: calls.append(inputs), with_kwargs=True)
    document = {"text": TEXTS[0], **({"paragraph_starts": list(range(0, len(TEXTS[0]), 9))} if own else {})}
    result = recall(model, [document], tokenizer=tokenizer, context=60, progress=False, draws=20)
    hook.remove()
    losses = []
    for inputs in calls:
        tokens, coordinates = inputs["input_ids"], inputs["coordinates"]
        assert tokens[0, -16:].tolist() == tokens[0, -56:-40].tolist()
        if own:
            assert coordinates[0, -17, 0] == coordinates[0, -1, 0] > 0
        else:
            assert torch.equal(coordinates, model.get_coordinates(tokens))
        labels = torch.where(torch.arange(60) >= 48, tokens, -100)
        losses.append(model(tokens, coordinates=coordinates, labels=labels).loss.item())
    assert result.loss == pytest.approx(np.mean(losses))


def test_too_little_text_is_explained(tokenizer):
    model = tiny_model(tokenizer)
    with pytest.raises(ValueError, match="Use longer texts"):
        recall(model, ["A short text."], tokenizer=tokenizer, **QUIET)
    found = run_analyses(model, TEXTS[:1], "recall", tokenizer=tokenizer, context=20, **QUIET).results
    assert isinstance(found["recall"], Skipped)
    with pytest.raises(ValueError, match="no language-model head"):
        recall(model.model, TEXTS, tokenizer=tokenizer)


def test_chosen_distances_give_the_same_figures(tokenizer):
    model, options = tiny_model(tokenizer), {"tokenizer": tokenizer, "context": 128, **QUIET}
    every, chosen = recall(model, TEXTS, **options), recall(model, TEXTS, distances=[108, 32], **options)
    assert chosen.distances == (32, 108)
    assert chosen.loss == pytest.approx(every.part(32, 108).loss)
    for distances in ([109], [8], [], 64, [64.0]):
        with pytest.raises(ValueError, match="whole numbers from 16 to 108"):
            recall(model, TEXTS, distances=distances, **options)
