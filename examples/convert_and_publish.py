"""Convert a pretrained model, fine-tune it with the frequency ramp, and push it to the Hub.

Afterwards, `python examples/standalone.py REPO_ID` runs it on a machine without this package.
"""

import argparse
from pathlib import Path

from hrope_hf import TrainConfig, convert, train
from hrope_hf.publish import PublishConfig, publish

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("repo_id", help="OWNER/NAME; it is created as private")
parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--data", default="python-stdlib")
parser.add_argument("--out", type=Path, default=Path("runs/converted"))
parser.add_argument("--max-steps", type=int, default=200)
parser.add_argument("--context", type=int, default=512)
args = parser.parse_args()

args.out.mkdir(parents=True)
model, tokenizer = convert(args.source, mode="axial", corpus=args.data)
model.save_pretrained(args.out / "untuned")
tokenizer.save_pretrained(args.out / "untuned")

tuned = train(
    TrainConfig(
        from_checkpoint=args.out / "untuned",
        data=args.data,
        out=args.out / "tuned",
        max_steps=args.max_steps,
        context=args.context,
        batch_size=1,
        ramp_to=0.1,
        max_eval_windows=8,
    )
)
publish(PublishConfig(checkpoint=str(tuned), repo_id=args.repo_id, private=True))
