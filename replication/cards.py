"""model_cards/: a card for each variant, and the checkpoints that are kept beside them."""

import shutil
from pathlib import Path

from hrope_hf.analysis import Results
from hrope_hf.core.checkpoints import load_hrope_config
from hrope_hf.publish import UNPUBLISHED, findings_of
from hrope_hf.report.model_card import model_card

from .arms import CHECKPOINTS, PAIR

CARDS = CHECKPOINTS.parent
_REBUILD = """

To train it again and publish it, with your account as `OWNER`:

```bash
hrope study --preset small --variants {variant} --seeds 0 --out runs/{variant}
hrope publish runs/{variant} OWNER/hrope --license apache-2.0
```"""
_KEPT = """

To use it now, `import hrope_hf` and load [checkpoints/{variant}](checkpoints/{variant}) by its path."""


def save_card(study: Results, folder: Path) -> None:
    """Write the card of the first seed of the study in `folder`, and keep the weights of the main pair."""
    run = study.runs[0]
    checkpoint = folder / run.corpus / run.model / f"seed-{run.seed}"
    note = (UNPUBLISHED + _REBUILD + _KEPT * (run.model in PAIR)).format(variant=run.model)
    card = model_card(
        load_hrope_config(checkpoint),
        f"OWNER/hrope-{run.corpus}-{run.model}-seed-{run.seed}",
        checkpoint,
        license="apache-2.0",
        findings=findings_of(run),
        note=note,
    )
    card.save(CARDS / f"{run.model}.md")
    if run.model in PAIR:
        _copy_without_code(checkpoint, CHECKPOINTS / run.model)


def _copy_without_code(checkpoint: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for path in (*checkpoint.glob("*.json"), *checkpoint.glob("*.safetensors")):
        shutil.copyfile(path, target / path.name)
    # With no code to point at, AutoTokenizer would fall back on a plain tokenizer that gives no ids.
    for module in ("configuration_hrope", "modeling_hrope", "tokenization_hrope"):
        (target / f"{module}.py").write_text(
            f"from hrope_hf.model.{module} import *  # noqa: F403\n", "utf-8"
        )
