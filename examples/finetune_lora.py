"""Fine-tune with PEFT's LoRA, on a stock Trainer or (--sft) on TRL's SFTTrainer with packing."""

import argparse

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from hrope_hf import load_corpus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint")
parser.add_argument("--data", default="python-stdlib")
parser.add_argument("--out", default="runs/lora")
parser.add_argument("--max-steps", type=int, default=100)
parser.add_argument("--context", type=int, default=256)
parser.add_argument("--sft", action="store_true")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.checkpoint)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(args.checkpoint, dtype="float32")
# With "rotary_emb", a learned rotary matrix is trained too, and saved with the adapter.
lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=["rotary_emb"])
model = get_peft_model(model, lora)
documents = load_corpus(args.data, "train", max_documents=200)
settings = {
    "max_steps": args.max_steps,
    "learning_rate": 3e-4,
    "per_device_train_batch_size": 2,
    "bf16": False,
}

if args.sft:
    from trl import SFTConfig, SFTTrainer

    config = SFTConfig(args.out, packing=True, max_length=args.context, **settings)
    trainer = SFTTrainer(model, config, train_dataset=documents, processing_class=tokenizer)
else:
    rows = documents.map(lambda row: tokenizer(row["text"], truncation=True, max_length=args.context))
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = Trainer(
        model, TrainingArguments(args.out, **settings), collator, rows, processing_class=tokenizer
    )

trainer.train()
trainer.save_model()
print(f"The adapter is in {args.out}. `hrope publish` merges it into its base.")
