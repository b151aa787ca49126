import csv
import json
from importlib.resources import files

import pytest
from chats import TAGGED, UNTAGGED, chat, chat_tokenizer, save_rows
from datasets import Dataset
from support import tiny_model
from tokenizers.processors import TemplateProcessing
from transformers import GenerationConfig

from hrope_hf import HRopeTokenizer
from hrope_hf.data import CorpusWarning, choose_rules, corpus_hash, load_corpus, make_windows
from hrope_hf.data.conversations import stop_at_turn_ends

SYSTEM = {"role": "system", "content": "Be brief. \r\n"}
MESSAGES = [{"messages": chat(0, 1)}, {"messages": [SYSTEM, *chat(1, 3)]}, {"messages": chat(2)[:-1]}]
PAIRS = [{"prompt": chat(seed)[:cut], "completion": chat(seed)[cut:]} for seed, cut in enumerate((1, 3))]
# The second's join falls inside a token, and the third spells out its own end.
PLAIN = [
    {"prompt": "The old\n\n", "completion": "river walks. "},
    {"prompt": "Over the riv", "completion": "er stone"},
    {"prompt": "A bird", "completion": " sees<|endoftext|>"},
]


@pytest.fixture(scope="module")
def shared(tokenizer):
    """With a BOS before every text, which a rendered template must not be given."""
    source = chat_tokenizer(tokenizer)
    source.bos_token = source.eos_token
    bos = (source.bos_token, source.bos_token_id)
    source.backend_tokenizer.post_processor = TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
    return HRopeTokenizer.wrap(source)


@pytest.fixture
def templated(shared):
    def with_template(template=UNTAGGED):
        shared.chat_template = template
        return shared

    return with_template


def real(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text("utf-8")


def labelled(rows):
    return [(row["input_ids"], row["labels"]) for row in rows]


def ours(rows, tokenizer, context=500):
    return labelled(make_windows(load_corpus(rows), tokenizer, context))


def answers(rows, tokenizer):
    return [tokenizer.decode([one for one in labels if one >= 0]) for _, labels in ours(rows, tokenizer)]


def trls(rows, tokenizer, folder, context=500):
    from trl import SFTConfig, SFTTrainer

    config = SFTConfig(
        folder, max_length=context, assistant_only_loss="messages" in rows[0], bf16=False, use_cpu=True
    )
    trainer = SFTTrainer(tiny_model(tokenizer), config, None, Dataset.from_list(rows), None, tokenizer)
    return labelled(trainer.train_dataset)


@pytest.mark.parametrize("rows", [MESSAGES, PAIRS, PLAIN], ids=["messages", "pairs", "plain"])
def test_labels_are_sft_trainers(rows, templated, tmp_path):
    expected = trls(rows, templated(TAGGED), tmp_path)
    assert ours(rows, templated(TAGGED)) == expected == ours(rows, templated(UNTAGGED))


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "llama3", "llama3_1_v2", "phi3", "mistral"])
def test_a_real_template_without_tags_is_labelled_as_trl_patches_it(name, templated, tmp_path):
    assert "endgeneration" not in real(name)
    rows = [{"messages": chat(0, 1)}, {"messages": [SYSTEM, *chat(1, 2)]}]
    assert ours(rows, templated(real(name)), 900) == trls(rows, templated(real(name)), tmp_path, 900)


def test_tools_reach_the_template_and_their_results_are_not_scored(templated, tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": {"b": 2, "a": 1}}}
    turns = [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "Three."},
    ]
    rows = [{"messages": turns, "tools": json.dumps([{"type": "function", "function": {"name": "add"}}])}]
    tokenizer = templated(real("qwen2_5"))
    found = ours(rows, tokenizer, 900)
    assert found == trls(rows, tokenizer, tmp_path, 900) and "<tools>" in tokenizer.decode(found[0][0])


def test_a_template_that_treats_the_last_turn_apart(templated):
    rows = [{"messages": chat(0, answer="Yes.")}]
    thoughts = "<think>\n\n</think>\n\n"
    assert answers(rows, templated(real("qwen3"))) == [f"Yes.<|im_end|>\n{thoughts}Yes.<|im_end|>\n"]


def test_an_answer_may_open_the_conversation(templated):
    rows = [{"messages": chat(0, answer="Yes.")[1:]}]
    assert answers(rows, templated(real("smollm2"))) == ["Yes.<|im_end|>\n" * 2]


def test_cut_answers_are_counted_and_cut_as_trl_cuts_them(templated, tmp_path):
    question = {"role": "user", "content": "the " * 60}
    rows = [{"messages": turns} for turns in (chat(0, 1, "Yes."), chat(1, 4), [question, chat(2)[1]])]
    with pytest.warns(CorpusWarning, match="cuts off answers in 2 of 3 conversations, and leaves 1 with"):
        assert ours(rows, templated(), 60) == trls(rows, templated(TAGGED), tmp_path, 60)
    with pytest.raises(ValueError, match="No answer begins within the context of 8 tokens"):
        ours(rows, templated(), 8)


def test_turns_beyond_the_context_are_not_rendered_one_by_one(templated, monkeypatch):
    tokenizer, calls = templated(), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: calls.append(1) or render(*a, **k))
    with pytest.warns(CorpusWarning, match="cuts off"):
        ours([{"messages": chat(0, 200)}], tokenizer, 60)
    assert len(calls) < 10


@pytest.mark.parametrize("rows", [MESSAGES, MESSAGES[:1], PAIRS, PLAIN])
def test_every_source_of_rows_gives_the_same_conversations(rows, tmp_path):
    expected = [json.loads(text) for text in load_corpus(rows)["conversation_json"]]
    assert expected == rows
    extra = [{"source": "A long note. " * 30, **row} for row in rows]
    (tmp_path / "a.json").write_text(json.dumps(extra, indent=1))
    (tmp_path / "b.json").write_text(json.dumps({"data": rows}))
    table = Dataset.from_list(extra)
    table.to_parquet(tmp_path / "a.parquet")
    save_rows(tmp_path / "a.jsonl", rows)
    if rows is not PAIRS:
        with (tmp_path / "a.csv").open("w", newline="") as file:
            cells = [row.values() if rows is PLAIN else [json.dumps(row["messages"])] for row in rows]
            csv.writer(file).writerows([rows[0], *cells])
    for source in (*tmp_path.iterdir(), table, table.to_iterable_dataset(), load_corpus(rows)):
        assert list(map(json.loads, load_corpus(source)["conversation_json"])) == rows, source


def test_a_text_column_still_comes_first():
    rows = [{"text": f"Text {number}.", **row} for number, row in enumerate(MESSAGES)]
    with pytest.warns(CorpusWarning, match="read as the plain text of their 'text' column: 3"):
        assert load_corpus(rows).to_list() == load_corpus([row["text"] for row in rows]).to_list()
    assert load_corpus(rows, text_column="messages").to_list() == load_corpus(MESSAGES).to_list()
    assert load_corpus(PLAIN, text_column="prompt").column_names == ["id", "text"]
    assert load_corpus([{"messages": ["It rained all day.", "We left."]}]).column_names == ["id", "text"]


def test_plain_text_among_conversations_is_windowed_as_ever(templated):
    windows = make_windows(load_corpus([MESSAGES[0], {"text": "The old river."}]), templated(), 500)
    alone = make_windows(load_corpus(["The old river."]), templated(), 500)
    assert "labels" not in alone.column_names
    assert labelled(windows) == [*ours(MESSAGES[:1], templated()), (alone[0]["input_ids"],) * 2]


def test_the_hash_knows_where_the_answer_starts():
    one, other = (load_corpus([{"prompt": "a b c"[:cut], "completion": "a b c"[cut:]}]) for cut in (1, 3))
    assert one[0]["text"] == other[0]["text"] and corpus_hash(one) != corpus_hash(other)


def test_chats_choose_the_turns_rules():
    assert [choose_rules(rows) for rows in (MESSAGES, PAIRS, PLAIN)] == ["turns", "turns", "prose"]


def test_a_conversation_with_no_answer_is_counted():
    with pytest.warns(CorpusWarning, match=r"with no answer: 1 \(first: the corpus, row 1\)"):
        assert len(load_corpus([MESSAGES[0], {"messages": chat(0)[:1]}])) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "bot", "content": "Hi"}]}, "message 1 has the unknown role 'bot'"),
        ({"conversations": [{"from": "human", "value": "Hi"}]}, "unknown role 'human'"),
        ({"messages": [{"role": "user", "content": None}]}, "content of message 1 is None"),
        ({"messages": "Hi"}, "messages must be a list"),
        ({"prompt": "Hi", "completion": None}, "both be strings or both be lists"),
        ({"prompt": "Hi", "completion": chat(0)[1:2]}, "both be strings or both be lists"),
        ({**MESSAGES[0], "tools": "a hammer"}, "tools must be a list"),
        ({**MESSAGES[0], "paragraph_starts": [0, 4]}, "offsets can't point into it"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(ValueError, match=f"row 1: .*{message}"):
        load_corpus([MESSAGES[0], row])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        (UNTAGGED.replace("in messages", "in messages if message.role != 'system'"), "the role 'system'"),
        ("{{ raise_exception('No system role') }}", r"refuses this conversation \(No system role\)"),
        ("{{ messages | length }}" + UNTAGGED, "rewrites earlier turns"),
        (TAGGED.replace("== 'assistant'", "== 'model'"), "marks none of it as an answer"),
    ],
)
def test_a_template_that_cant_serve_is_named(template, message, templated):
    with pytest.raises(ValueError, match=f"row#0.*{message}"):
        ours(MESSAGES[1:2], templated(template))


@pytest.mark.parametrize("stops", [None, 0, [0, 1]])
def test_the_end_of_a_turn_joins_the_stop_tokens_once(stops, templated):
    config, tokenizer = GenerationConfig(eos_token_id=stops), templated()
    stop_at_turn_ends(config, tokenizer)
    stop_at_turn_ends(config, tokenizer)
    before = {"None": [], "0": [0]}.get(str(stops), stops)
    assert config.eos_token_id == [*before, tokenizer.convert_tokens_to_ids("<|im_end|>")]
