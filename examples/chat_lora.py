"""Convert a chat model so that each turn is a paragraph, fine-tune it with LoRA, and chat with it."""

import argparse
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments, pipeline

from hrope_hf import FrequencyRamp, convert
from hrope_hf.data import load_corpus, load_held_out, make_windows
from hrope_hf.data.conversations import stop_at_turn_ends

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", help="rows with messages (default: made-up chats about pets)")
parser.add_argument("--out", type=Path, default="runs/chat-lora")
parser.add_argument("--max-steps", type=int, default=40)
parser.add_argument("--context", type=int, default=256)
args = parser.parse_args()


def pet_chat(pet: str, name: str) -> list[dict[str, str]]:
    return [
        {"role": "user", "content": f"My {pet} is called {name}."},
        {"role": "assistant", "content": "Noted."},
        {"role": "user", "content": f"What is my {pet} called?"},
        {"role": "assistant", "content": f"{name}, you said."},
    ]


pets, names = ("cat", "dog", "horse", "parrot"), ("Ada", "Bruno", "Clover", "Dot", "Echo", "Fern")
data = args.data or [{"messages": pet_chat(pet, name)} for pet in pets for name in names]
training, held_out = load_corpus(data, "train"), load_held_out(data, max_documents=50)

model, tokenizer = convert(args.source, corpus=training, rules="turns", dtype="float32")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
stop_at_turn_ends(model.generation_config, tokenizer)
# The ramp below changes the rotary matrix, so the adapter keeps a copy of it.
lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=["rotary_emb"])
model = get_peft_model(model, lora)

settings = {"learning_rate": 1e-3, "per_device_train_batch_size": 2, "save_strategy": "no", "bf16": False}
trainer = Trainer(
    model,
    TrainingArguments(args.out, max_steps=args.max_steps, **settings),
    DataCollatorForSeq2Seq(tokenizer),  # pads the windows' own labels, which leave out all but the answers
    make_windows(training, tokenizer, args.context),
    make_windows(held_out, tokenizer, args.context),
    # A converted model's paragraph channel starts nearly idle.
    callbacks=[FrequencyRamp(paragraph=0.1)],
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
print(f"Loss on held-out answers: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after.")

model = model.merge_and_unload()
model.config.use_cache = True  # Trainer turned it off.
model.save_pretrained(args.out)
tokenizer.save_pretrained(args.out)

chat, messages = pipeline("text-generation", str(args.out)), []
for question in ("My rabbit is called Juniper.", "What is my rabbit called?"):
    messages.append({"role": "user", "content": question})
    messages = chat(messages, max_new_tokens=20, do_sample=False)[0]["generated_text"]
    print(f"User: {question}\nAssistant: {messages[-1]['content']}")
