"""Stock Trainer, PEFT, TRL, lm-eval and torch.compile, with no special code."""

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from support import prose, tiny_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, DataCollatorForLanguageModeling, Trainer, TrainingArguments

from hrope_hf import FrequencyRamp

TEXTS = [prose(seed, 2 + seed) for seed in range(4)]
QUIET = {"report_to": "none", "use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "bf16": False}


def mean_loss(model, rows):
    """The loss per predicted token, from one pass for each row."""
    rows = [{name: torch.tensor([values]) for name, values in row.items()} for row in rows]
    counts = [row["input_ids"].shape[1] - 1 for row in rows]
    losses = [model(**row, labels=row["input_ids"]).loss.item() for row in rows]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def fit(model, tokenizer, folder, rows, callbacks=None, **options):
    arguments = TrainingArguments(folder, **{**QUIET, "max_steps": 1, "learning_rate": 1e-2, **options})
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return (
        Trainer(model, arguments, collator, Dataset.from_list(rows), callbacks=callbacks)
        .train()
        .training_loss
    )


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_stock_trainer_passes_the_given_ids(tokenizer, tmp_path, accumulation):
    rows = [dict(tokenizer.encode_structured(text, [0, 9, 20])) for text in TEXTS]
    model = tiny_model(tokenizer, bind=False)
    expected = mean_loss(model, rows)
    batch = {"per_device_train_batch_size": 4 // accumulation, "gradient_accumulation_steps": accumulation}
    assert fit(model, tokenizer, tmp_path, rows, **batch) == pytest.approx(expected, abs=1e-4)


def test_a_stock_trainer_does_not_decay_a_learned_matrix(tokenizer, tmp_path):
    momenta = []
    for decay in (0.0, 10.0):
        model = tiny_model(tokenizer, "hrope_mixed")
        fit(model, tokenizer, tmp_path, [dict(tokenizer(text)) for text in TEXTS], weight_decay=decay)
        momenta.append(model.get_momenta())
    assert torch.equal(*momenta)
    assert not torch.equal(momenta[0], tiny_model(tokenizer, "hrope_mixed").get_momenta())


@pytest.mark.parametrize("variant", ["hrope_mixed", "hrope_axial"])
def test_lora_trains_the_matrix_and_saves_it_with_the_adapter(tokenizer, tmp_path, variant):
    tiny_model(tokenizer, variant).save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    start = base.get_momenta()
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", modules_to_save=["rotary_emb"]))
    callbacks = [FrequencyRamp(paragraph=0.3)] if variant == "hrope_axial" else []
    rows = [dict(tokenizer(text)) for text in TEXTS]
    fit(model, tokenizer, tmp_path, rows, callbacks, max_steps=2, gradient_checkpointing=True)
    model.eval().save_pretrained(tmp_path / "adapter")
    assert not torch.equal(model.get_momenta(), start)

    inputs = tokenizer.encode_structured(prose(7), [0, 9], return_tensors="pt")
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert torch.equal(loaded.get_momenta(), model.get_momenta())
    assert_close(loaded(**inputs).logits, model(**inputs).logits)
    generated = loaded.generate(**inputs, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    assert_close(generated.logits[0], model(**inputs).logits[:, -1], atol=1e-4, rtol=0)
    assert_close(loaded.merge_and_unload()(**inputs).logits, model(**inputs).logits, atol=1e-4, rtol=0)


def test_a_ramp_that_an_adapter_would_lose_is_refused(tokenizer, tmp_path):
    model = get_peft_model(tiny_model(tokenizer), LoraConfig())
    with pytest.raises(ValueError, match="modules_to_save"):
        fit(model, tokenizer, tmp_path, [dict(tokenizer(TEXTS[0]))], [FrequencyRamp(paragraph=0.3)])


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("indexing", ["running", "nested"])
def test_sft_trainer_gives_the_loss_of_separate_documents(tokenizer, tmp_path, packing, indexing):
    from trl import SFTConfig, SFTTrainer

    model = tiny_model(tokenizer, indexing=indexing)
    expected = mean_loss(model, [dict(tokenizer(text + tokenizer.eos_token)) for text in TEXTS])
    arguments = SFTConfig(tmp_path, max_steps=1, packing=packing, max_length=512, **QUIET)
    trainer = SFTTrainer(
        model, arguments, train_dataset=Dataset.from_dict({"text": TEXTS}), processing_class=tokenizer
    )
    assert len(trainer.train_dataset) == (1 if packing else 4)
    assert trainer.train().training_loss == pytest.approx(expected, abs=1e-4)


def test_lm_eval_scores_a_checkpoint_from_token_ids(tokenizer, tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model = tiny_model(tokenizer)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    pairs = [(text, " The bird.\n\nA road.") for text in TEXTS]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    scores = HFLM(pretrained=str(tmp_path), device="cpu", batch_size=3).loglikelihood(requests)
    for (context, ending), (score, _) in zip(pairs, scores, strict=True):
        inputs, start = tokenizer(context + ending, return_tensors="pt"), len(tokenizer(context).input_ids)
        chances = model(**inputs).logits[0, start - 1 : -1].log_softmax(-1)
        assert score == pytest.approx(chances.gather(1, inputs.input_ids[:, start:].T).sum().item(), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["hrope_mixed", "rand_axial"])
def test_compiled_training_gives_the_same_gradients(tokenizer, variant):
    model = tiny_model(tokenizer, variant, num_hidden_layers=1).train()
    first = torch.tensor([tokenizer(prose(1)).input_ids[:48]])
    compiled = torch.compile(model)
    # The second text has the first's shape, so stale coordinates would be reused unnoticed.
    for seed, input_ids in enumerate([first, first.roll(5)]):
        gradients = []
        for forward in (model, compiled):
            torch.manual_seed(seed)
            model.zero_grad()
            forward(input_ids, labels=input_ids).loss.backward()
            gradients.append({name: value.grad.clone() for name, value in model.named_parameters()})
        assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_compiled_decoding_with_a_static_cache(tokenizer):
    from transformers import CompileConfig

    model = tiny_model(tokenizer, "rand_axial", num_hidden_layers=1)
    inputs = tokenizer(prose(1), return_tensors="pt")
    compiling = CompileConfig(backend="aot_eager", mode=None)
    compiling._compile_all_devices = True
    options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**inputs, cache_implementation="static", compile_config=compiling, **options)
    assert_close(
        output.logits, model.generate(**inputs, use_cache=False, **options).logits, atol=2e-4, rtol=0
    )


def test_label_smoothing_scores_the_next_token(tokenizer, tmp_path):
    model, row = tiny_model(tokenizer), dict(tokenizer(TEXTS[0]))
    input_ids = torch.tensor(row["input_ids"])
    logits = model(input_ids[None]).logits[0]
    expected = torch.nn.functional.cross_entropy(logits[:-1], input_ids[1:], label_smoothing=0.1).item()
    assert fit(model, tokenizer, tmp_path, [row], label_smoothing_factor=0.1) == pytest.approx(
        expected, abs=1e-4
    )
