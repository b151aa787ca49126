"""What a result was measured on: enough to tell seeds of one model from repeats and from other models."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from hrope_hf.core.types import Fields, Record

Traits = dict[str, str | int | None]

# Those of a training record's settings that change the model, and that its config may not show.
_RECIPE = (
    *("num_hidden_layers", "num_attention_heads", "hidden_size", "vocab_size", "model", "indexing"),
    *("paragraph_top_frequency", "context", "batch_size", "learning_rate", "momenta_learning_rate"),
    *("warmup_steps", "weight_decay", "ramp_to", "ramp_sentences_to", "ramp_steps"),
)
# Trainer's arguments that have no bearing on what is learned.
_INCIDENTAL = re.compile(
    r"hub|log|report_to|save_|eval|dataloader|run_name|tqdm|per_device|accumulation|seed"
)


@dataclass(frozen=True, kw_only=True)
class Origin:
    """One training run, as it was measured."""

    seed: int | None = None  # of its training
    weights: str | None = None  # a hash; None where the result was saved without one
    traits: Traits = field(default_factory=dict)  # of the model and the measurement: what seeds must share


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=str).encode()).hexdigest()[:12]


def training_traits(record: Fields | None, step: int | None) -> Traits:
    """From a run's training.json. `step` is for a checkpoint from the middle of the run."""
    if not record or "settings" not in record:
        return {} if step is None else {"training steps": step}
    settings = record["settings"]
    trainer = {
        name: value for name, value in settings.get("trainer", {}).items() if not _INCIDENTAL.search(name)
    }
    return {
        "training steps": settings.get("max_steps") if step is None else step,
        "training settings": digest([settings.get(name) for name in _RECIPE]),
        "Trainer's arguments": digest(trainer),
        "training text": digest(record.get("data_hash")),
        **({"earlier training": record["earlier_training"]} if record.get("earlier_training") else {}),
    }


def training_conditions(record: Fields | None) -> Record:
    """What two runs must share, but for the setting under study, if their gap is to be that setting's."""
    record = record or {}
    settings = {
        name: value for name, value in record.get("settings", {}).items() if name not in ("seed", "data")
    }
    inputs = {"training text": record.get("data_hash"), "starting point": record.get("start_hash")}
    return {**settings, **inputs, "precision": record.get("tuning", {}).get("precision", "float32")}


def check_seeds(origins: Sequence[Origin]) -> None:
    """Refuse runs that aren't different seeds of one model, measured alike, as far as they record it."""
    for name in dict.fromkeys(name for origin in origins for name in origin.traits):
        values = dict.fromkeys(origin.traits[name] for origin in origins if name in origin.traits)
        if len(values) > 1:
            raise ValueError(
                f"These runs differ in {name} ({', '.join(map(str, values))}), so they aren't seeds of one "
                "model. Keep them apart, and compare them."
            )
    weights = [origin.weights for origin in origins if origin.weights is not None]
    if len(set(weights)) < len(weights):
        raise ValueError("The same run is given more than once, and a repeat is not a seed. Give it once.")
    seeds = [origin.seed for origin in origins if origin.seed is not None]
    if len(set(seeds)) < len(seeds):
        raise ValueError(
            f"These runs have the training seeds {seeds}, and a repeat is not a seed. Give each seed once."
        )


def seed_orders(models: Sequence[Sequence[int | None]]) -> list[list[int]] | None:
    """For each model's training seeds, the order that pairs them with the others'; None if there is none.

    A config can't tell seed 0 from no seed, so one unknown seed among known ones counts as 0.
    """
    labels = [[seed or 0 for seed in seeds] for seeds in models]
    if len(labels[0]) < 2 or any(sorted(seeds) != sorted(set(labels[0])) for seeds in labels):
        return None
    return [sorted(range(len(seeds)), key=seeds.__getitem__) for seeds in labels]
