"""Which speed-ups a run takes, from what the device can do and how large the run is."""

import os
from dataclasses import dataclass

import torch
from transformers.utils import is_triton_available

from hrope_hf.core.types import Fields, Record
from hrope_hf.training.config import STOCK_PRECISIONS, Precision

# Compiling costs time by the layer, and saves it by the layer, token and unit of width. At this many tokens ×
# width, some 2,000 steps of the paper preset, the estimated saving is a minute or two on a recent GPU.
WORTH_COMPILING = 2**34
# Half a gigabyte in float32, which the stock loss holds several times over.
MANY_LOGITS = 2**27


@dataclass(frozen=True)
class Abilities:
    device: str
    bfloat16: bool
    compiler: bool

    @classmethod
    def of(cls, device: torch.device) -> "Abilities":
        if device.type != "cuda":
            return cls(device.type, bfloat16=True, compiler=True)
        return cls(
            "cuda",
            bfloat16=torch.cuda.is_bf16_supported(including_emulation=False),
            compiler=is_triton_available() and torch.cuda.get_device_capability(device) >= (7, 0),
        )


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One process's part of a run."""

    passes: int
    rows: int  # windows in a pass
    length: int  # tokens in the longest window, to which a compiled pass is padded
    usual_length: int  # tokens in the longest window of a usual pass
    width: int
    vocabulary: int
    # The lean loss reads the head's weight, and would miss a cap or a scale on the logits.
    alters_logits: bool = False
    # Sharding, label smoothing, Liger, a router's loss and Trainer's own compilation need the stock pass.
    is_left_to_trainer: bool = False


@dataclass(frozen=True)
class Tuning:
    """If a path fails its check, these are given up from the last to the first."""

    precision: Precision = "float32"
    lean_loss: bool = False
    compile: bool = False

    def __str__(self) -> str:
        return self.precision + ", compiled" * self.compile + ", with the lean loss" * self.lean_loss


def choose(abilities: Abilities, work: Workload, asked: Fields) -> Tuning:
    """What was `asked` for, and for the rest whatever pays on this device."""
    if asked.get("precision") == "bfloat16" and not abilities.bfloat16:
        raise ValueError("This GPU has no bfloat16. Use another, or start a run with --precision float32.")
    if asked.get("compile") and not abilities.compiler:
        raise ValueError("torch can't compile for this GPU. Use another, or start a run with --no-compile.")
    if work.is_left_to_trainer and (asked.get("compile") or asked.get("lean_loss")):
        raise ValueError(
            "--compile and --lean-loss don't go with FSDP, DeepSpeed, label smoothing, Liger, a router's "
            "loss or Trainer's own --torch_compile. Leave them out."
        )
    if work.alters_logits and asked.get("lean_loss"):
        raise ValueError(
            "This model caps or scales its logits, as Gemma 2 and Granite do, and the lean loss doesn't. "
            "Leave out --lean-loss."
        )
    if abilities.device != "cuda" or work.is_left_to_trainer:
        return Tuning(**asked)
    is_long = work.passes * work.rows * work.usual_length * work.width >= WORTH_COMPILING
    paying: Record = {
        "precision": "bfloat16" if abilities.bfloat16 else "float32",
        "compile": abilities.compiler and is_long and 2 * work.usual_length > work.length,
        "lean_loss": work.rows * work.length * work.vocabulary >= MANY_LOGITS and not work.alters_logits,
    }
    return Tuning(**{**paying, **asked})


def stock_precision(trainer: Fields) -> Precision | None:
    """The precision that Trainer's own flags, or else `accelerate launch`, ask for."""
    name = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if trainer.keys() & {"bf16", "fp16"}:
        name = next((flag for flag in ("bf16", "fp16") if trainer.get(flag)), name or "no")
    return next((precision for precision, stock in STOCK_PRECISIONS.items() if stock == name), None)


def recorded_tuning(record: Fields) -> Record:
    """The `tuning` of a run's record. A record without one is of a run on the stock Trainer's path."""
    precision = stock_precision(record["settings"]["trainer"]) or "float32"
    return record.get("tuning") or vars(Tuning(precision))
