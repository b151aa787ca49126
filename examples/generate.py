"""Generate with ids derived by the model, and again with a paragraph boundary of your own."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

import hrope_hf  # noqa: F401  Registers the Auto classes.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.checkpoint)
model = AutoModelForCausalLM.from_pretrained(args.checkpoint)
text = "The river rose all night. By morning"

derived = tokenizer(text, return_tensors="pt")
split = tokenizer.encode_structured(text, paragraph_starts=[0, text.index("By")], return_tensors="pt")
for name, inputs in (("One paragraph", derived), ("Two paragraphs", split)):
    output = model.generate(**inputs, max_new_tokens=20, num_beams=2)
    print(f"{name}: {tokenizer.decode(output[0])!r}")
