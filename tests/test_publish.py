"""Pushes to a stand-in Hub, and loads from it in a process that can't import the package."""

import json
import re

import pytest
import torch
from hub_stand_in import TOKEN, Hub
from huggingface_hub import ModelCard
from peft import LoraConfig, PeftModel, get_peft_model
from support import SHAPE, TINY_RUN, prose, run_python, special_ids
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from _hrope_launcher import main
from hrope_hf import TrainConfig, train
from hrope_hf.publish import PublishConfig, publish

PUSH = """
import sys
import torch
from peft import LoraConfig, get_peft_model
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments
from _hrope_launcher import main
from hrope_hf import convert

corpus, text = sys.argv[1:]
model, tokenizer = convert("maker/source", mode="exact")
model.push_to_hub("me/direct")
tokenizer.push_to_hub("me/direct")

assert main(["convert", "maker/source", "--mode", "exact", "--out", "converted"]) == 0
tuning = ["train", "--from", "converted", "--data", corpus, "--context", "32", "--max-steps", "2"]
assert main([*tuning, "--out", "tuned", "--push_to_hub", "--hub_model_id", "me/trained"]) == 0
assert main(["publish", "tuned", "me/published", "--private"]) == 0
assert main(["publish", "tuned", "me/direct", "--private"]) == 1

lora = LoraConfig(init_lora_weights=False, modules_to_save=["rotary_emb"])
adapter = get_peft_model(type(model).from_pretrained("converted"), lora)
torch.nn.init.normal_(adapter.get_decoder().rotary_emb.momenta_bias)
adapter.save_pretrained("adapter")
assert main(["publish", "adapter", "me/merged"]) == 0

trainer = Trainer(
    model,
    TrainingArguments("stock", max_steps=1, hub_model_id="me/trainer", report_to="none"),
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    [tokenizer(text)],
    processing_class=tokenizer,
)
trainer.train()
trainer.push_to_hub()

sizes = "--max-steps 2 --context 64 --seeds 0 --analyses depth --training vocab_size=300".split()
assert main(["study", "--preset", "demo", "--data", f"words={corpus}", "--out", "study", *sizes]) == 0
assert main(["publish", "study", "me/study", "--license", "mit"]) == 0
"""
LOAD = """
import json, re, sys
sys.modules["hrope_hf"] = None  # Importing it now fails.
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

exec(re.search(r"```python\\n(.*?)```", ModelCard.load("me/published").text, re.S)[1], {})
logits = {}
for repo in sys.argv[2:]:
    inputs = AutoTokenizer.from_pretrained(repo, trust_remote_code=True)(sys.argv[1], return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(repo, trust_remote_code=True)
    logits[repo] = model(inputs.input_ids).logits[0, -1].tolist()
print(json.dumps(logits))
"""


@pytest.mark.slow
def test_every_way_of_pushing(tokenizer, tmp_path):
    source, work, corpus = tmp_path / "source", tmp_path / "work", tmp_path / "corpus.jsonl"
    LlamaForCausalLM(LlamaConfig(**SHAPE, **special_ids(tokenizer))).save_pretrained(source)
    tokenizer.save_pretrained(source)
    (source / "README.md").write_text("---\nlicense: apache-2.0\n---\nA model.")
    corpus.write_text("\n".join(json.dumps({"text": prose(seed)}) for seed in range(120)))
    work.mkdir()
    folders = {
        "me/direct": "converted",
        "me/trained": "tuned",
        "me/published": "tuned",
        "me/merged": "adapter",
        "me/trainer": "stock",
        "me/study-words-hrope_axial-seed-0": "study/words/hrope_axial/seed-0",
        "me/study-words-rand_axial-seed-0": "study/words/rand_axial/seed-0",
    }
    with Hub() as hub:
        hub.add("maker/source", source)
        hub.repos["me/merged"] = {"adapter_config.json": b"{}"}  # Left by an earlier push.
        log = run_python("-c", PUSH, corpus, prose(1), env=hub.environment(work / "home"), cwd=work)
        loaded = run_python("-c", LOAD, prose(1), *folders, env=hub.environment(tmp_path / "reader"))

    assert "The first paragraph ends here." in loaded
    logits = json.loads(loaded.splitlines()[-1])
    for repo, folder in folders.items():
        if folder == "adapter":
            model = PeftModel.from_pretrained(
                AutoModelForCausalLM.from_pretrained(work / "converted"), work / folder
            )
        else:
            model = AutoModelForCausalLM.from_pretrained(work / folder)
        inputs = (tokenizer if folder == "adapter" else AutoTokenizer.from_pretrained(work / folder))(
            prose(1), return_tensors="pt"
        )
        assert_close(torch.tensor(logits[repo]), model(**inputs).logits[0, -1], atol=1e-4, rtol=0)

    cards = {repo: ModelCard(hub.repos[repo]["README.md"].decode()) for repo in folders}
    for repo in ("me/direct", "me/trained", "me/published", "me/merged"):
        assert (cards[repo].data.license, cards[repo].data.base_model) == ("apache-2.0", "maker/source")
    assert cards["me/study-words-rand_axial-seed-0"].data.license == "mit"
    assert "- depth: " in cards["me/study-words-rand_axial-seed-0"].text
    assert [repo for repo, private in hub.private.items() if private] == ["me/published"]
    assert "adapter_config.json" not in hub.repos["me/merged"]
    for repo in folders.keys() - {"me/trainer"}:
        for name, content in hub.repos[repo].items():
            assert not name.endswith((".bin", ".pt", ".pth")), (repo, name)
            assert str(tmp_path).encode() not in content, (repo, name)
    assert TOKEN not in log
    assert not [path for path in work.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


@pytest.fixture(scope="module")
def run(documents, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    corpus = folder / "<b>my|notes.jsonl"
    corpus.write_text("\n".join(json.dumps({"text": text}) for text in documents))
    return train(TrainConfig(data=corpus, out=folder / "model", variant="rand_axial", **TINY_RUN))


def test_the_card_comes_from_the_run_and_its_snippet_works(run, tmp_path, capsys):
    publish(PublishConfig(checkpoint=str(run), repo_id="me/model", license="mit", save_cards=str(tmp_path)))
    card, record = ModelCard.load(tmp_path / "model.md"), json.loads((run / "training.json").read_text())
    assert (card.data.license, card.data.library_name) == ("mit", "transformers")
    for fact in (
        "`rand_axial`",
        f"{record['held_out_loss']:.4f}",
        record["data_hash"],
        r"\<b\>my\|notes.jsonl",
    ):
        assert fact in card.text
    assert str(run.parent) not in card.content
    exec(re.search(r"```python\n(.*?)```", card.text, re.S)[1].replace('"me/model"', repr(str(run))), {})
    assert "The first paragraph ends here." in capsys.readouterr().out


def test_a_dry_run_lists_the_files(run, capsys):
    assert main(["publish", str(run), "me/model", "--dry-run"]) == 0
    listing = capsys.readouterr().out
    assert all(
        name in listing for name in ("README.md", "model.safetensors", "modeling_hrope.py", "tokenizer.json")
    )


def test_what_cannot_be_published_is_refused(run, tokenizer, tmp_path):
    def dry_run(folder, repo_id="me/model"):
        publish(PublishConfig(checkpoint=str(folder), repo_id=repo_id, dry_run=True))

    with pytest.raises(FileNotFoundError, match="not the folder of a checkpoint"):
        dry_run(tmp_path)
    with pytest.raises(ValueError, match="Repo id"):
        dry_run(run, "a/b/c")
    stock = LlamaForCausalLM(LlamaConfig(**SHAPE, **special_ids(tokenizer)))
    stock.save_pretrained(tmp_path / "stock")
    with pytest.raises(ValueError, match="hrope convert"):
        dry_run(tmp_path / "stock")
    get_peft_model(stock, LoraConfig()).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="names no base model"):
        dry_run(tmp_path / "adapter")
