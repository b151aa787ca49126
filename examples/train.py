"""Train one hRoPE model from scratch, then load it as any other transformers model."""

import argparse

from transformers import pipeline

from hrope_hf import TrainConfig, train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="python-stdlib")
parser.add_argument("--out", default="runs/train")
parser.add_argument("--max-steps", type=int, default=500)
args = parser.parse_args()

folder = train(TrainConfig(data=args.data, out=args.out, preset="demo", max_steps=args.max_steps))
generate = pipeline("text-generation", str(folder))
print(generate("import os\n\n\ndef ", max_new_tokens=30, do_sample=False)[0]["generated_text"])
