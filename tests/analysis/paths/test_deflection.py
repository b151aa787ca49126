import json

import numpy as np
import pytest
import torch
from support import prose, tiny_model

from hrope_hf.analysis import deflection, edit_deflection, fake_merge
from hrope_hf.analysis.paths.triples import read_triples

TRIPLE = {
    "word": "stone",
    "with_cue": "The river stone sees a road.",
    "without_cue": "The stone sees a road.",
    "neutral": "The old stone sees a road.",
}
LATE_CUE = {**TRIPLE, "with_cue": "The stone sees a river."}


@torch.no_grad()
def paths(model, ids, **inputs):
    """[T, N + 1, width]"""
    output = model(torch.as_tensor(ids).view(1, -1), output_hidden_states=True, **inputs)
    return torch.stack(output.hidden_states, 2)[0].double()


def slow_measures(a, b):
    def angles(states):
        steps = states.diff(dim=-2)
        return torch.cosine_similarity(steps[..., 1:, :], steps[..., :-1, :], dim=-1).arccos().rad2deg()

    measures = (
        1 - torch.cosine_similarity(a[..., -1, :], b[..., -1, :], dim=-1),
        (a - b).norm(dim=-1),
        1 - torch.cosine_similarity(a.diff(dim=-2), b.diff(dim=-2), dim=-1),
        (angles(a) - angles(b)).abs(),
    )
    return np.array([measure.mean().item() for measure in measures])


def values(means):
    return [mean.value for mean in means.values()]


def test_an_encoder_follows_the_word_wherever_the_cue_is(stock, wordpiece):
    model = stock("bert")
    result = deflection(model, [LATE_CUE], tokenizer=wordpiece)
    plain, cued, neutral = (
        paths(model, wordpiece(LATE_CUE[name])["input_ids"])[place]
        for name, place in (("without_cue", 2), ("with_cue", 2), ("neutral", 3))
    )
    assert values(result.cue) == pytest.approx(slow_measures(plain, cued), rel=1e-3)
    assert values(result.excess) == pytest.approx(
        slow_measures(plain, cued) - slow_measures(plain, neutral), rel=1e-3
    )
    assert (result.split_words, result.source, result.cue["angle_gap"].interval) == (0, "your own", None)


def test_a_word_in_pieces_is_followed_at_its_last(tokenizer):
    model = tiny_model(tokenizer)
    triple = {name: text.replace("stone", "quartz") for name, text in TRIPLE.items()}
    result = deflection(model, [triple], tokenizer=tokenizer, final_norm=True)
    plain, cued = (
        paths(model, tokenizer(text)["input_ids"])[-1] for text in ("The quartz", "The river quartz")
    )
    assert result.split_words == 1
    assert values(result.cue) == pytest.approx(slow_measures(plain, cued), rel=1e-3)


def test_the_built_in_set_suits_a_causal_model_and_says_who_wrote_it(tokenizer):
    triples = read_triples(None)
    assert len({triple.word for triple in triples}) == len(triples) >= 30
    for triple in triples:
        sentences = (triple.with_cue, triple.neutral, triple.without_cue)
        before = [len(sentence[: triple.span(sentence)[0]].split()) for sentence in sentences]
        assert before[0] == before[1] == before[2] + 1
    result = deflection(tiny_model(tokenizer), tokenizer=tokenizer, draws=50)
    assert "model-written" in repr(result) and result.excess["angle_gap"].interval is not None
    wins = np.greater(result.cue_by_triple["angle_gap"], result.neutral_by_triple["angle_gap"]).sum()
    assert result.cue_wins["angle_gap"] == wins


def test_triples_come_from_json_and_json_lines(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([TRIPLE, LATE_CUE], indent=1))
    (tmp_path / "b.jsonl").write_text(f"{json.dumps(TRIPLE)}\n\n{json.dumps(LATE_CUE)}\n")
    (tmp_path / "c.csv").write_text("word,with_cue")
    assert (
        read_triples(tmp_path / "a.json")
        == read_triples(str(tmp_path / "b.jsonl"))
        == read_triples([TRIPLE, LATE_CUE])
    )
    with pytest.raises(ValueError, match="Give UTF-8 JSON"):
        read_triples(tmp_path / "c.csv")
    with pytest.raises(FileNotFoundError, match="no file of triples"):
        read_triples(tmp_path / "absent.json")


@pytest.mark.parametrize(
    ("triples", "message"),
    [
        ([{**TRIPLE, "neutral": "The stones see a road."}], "'stone' is not in 'The stones"),
        ([LATE_CUE], "put the edit before the word"),
        ([{**TRIPLE, "with_cue": "The river STONE sees a road."}], "ends in another token"),
        ([TRIPLE, {"word": "stone"}], "Triple 2 is"),
        ([], "no triples"),
    ],
)
def test_a_bad_triple_is_named(tokenizer, triples, message):
    with pytest.raises(ValueError, match=message):
        deflection(tiny_model(tokenizer), triples, tokenizer=tokenizer)


def test_a_word_outside_the_vocabulary_is_refused(stock, wordpiece):
    triple = {name: text.replace("stone", "quartz") for name, text in TRIPLE.items()}
    with pytest.raises(ValueError, match="can't spell 'quartz'"):
        deflection(stock("bert"), [triple], tokenizer=wordpiece)


def test_a_fake_merge_deflects_as_whole_edited_passes_do(tokenizer):
    model, corpus, expected = tiny_model(tokenizer), [prose(seed, paragraphs=3) for seed in range(3)], []
    for text in corpus:
        ids = torch.tensor([[*tokenizer(text)["input_ids"], tokenizer.eos_token_id]])
        coordinates = model.get_coordinates(ids)
        for later in (1, 2):
            merged, labels = coordinates.clone(), coordinates[0, :, 0]
            merged[0, labels >= later, 0] -= 1
            pair = (paths(model, ids, coordinates=c)[labels == later] for c in (coordinates, merged))
            expected.append(slow_measures(*pair))
    options = {"tokenizer": tokenizer, "progress": False}
    result = edit_deflection(model, corpus, final_norm=True, **options)
    assert values(result.measures) == pytest.approx(np.mean(expected, 0), rel=1e-3)
    assert result.sites == 6 == fake_merge(model, corpus, **options).sites
    assert result.by_layer[0].value == 0 < result.by_layer[1].value


def test_only_a_model_with_the_channel_is_deflected_by_a_fake_edit(stock, tokenizer):
    options = {"corpus": [prose(0)], "edit": "split", "tokenizer": tokenizer, "progress": False}
    blind = edit_deflection(tiny_model(tokenizer, "sent_axial"), **options)
    assert blind.sites > 0 and values(blind.measures) == [0, 0, 0, 0]
    assert min(values(edit_deflection(tiny_model(tokenizer), **options).measures)) > 1e-4
    assert edit_deflection(tiny_model(tokenizer), **options, context=5).measures["angle_gap"].value is None
    with pytest.raises(ValueError, match="only token positions"):
        edit_deflection(stock("llama"), **options)
