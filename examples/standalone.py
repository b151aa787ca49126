"""Run a checkpoint from its own code. This needs transformers and torch, and not hrope_hf."""

import argparse

from transformers import pipeline

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", help="a folder or a Hub name whose code you trust")
args = parser.parse_args()

generator = pipeline("text-generation", args.checkpoint, trust_remote_code=True, dtype="float32")
print(type(generator.model).__module__)
print(generator("The capital of France is", max_new_tokens=12, do_sample=False)[0]["generated_text"])
