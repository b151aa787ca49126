"""The settings of a training run: the Python interface, the flags, the config file and the saved record."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..files import public_name
from ..model.configuration_hrope import check_choice, variant_fields
from .presets import FINE_TUNING, SIZES

# What a checkpoint fixes, and `from_checkpoint` therefore excludes.
SHAPE_FIELDS = ("num_hidden_layers", "num_attention_heads", "hidden_size")
FROM_SCRATCH_FIELDS = (*SHAPE_FIELDS, "preset", "tokenizer", "vocab_size", "paragraph_top_frequency")
COUNTS = (*SHAPE_FIELDS, "batch_size", "max_steps", "ramp_steps", "save_steps", "max_eval_windows")


def _option(help: str, default: Any = None, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": help, **metadata})


@dataclass(kw_only=True)
class TrainConfig:
    """Train one model on one corpus. A field left at None takes the preset's value."""

    data: Any = field(metadata={"help": "a file, a folder, a Hub dataset or python-stdlib"})
    out: str | Path = field(metadata={"help": "the folder for the checkpoint"})
    variant: str | None = _option("hrope_axial (the default), rand_axial, flat, ...")
    from_checkpoint: str | Path | None = _option("fine-tune this hRoPE checkpoint", flag="--from")
    preset: str | None = _option("size and schedule: demo, small (the default) or paper")
    seed: int = _option("seeds the weights, the data order and the random control", 0)
    resume: bool = _option("continue an interrupted run in the same folder", False)

    text_column: str | None = _option("the column that holds the text")
    data_config: str | None = _option("the config of a Hub dataset")
    streaming: bool = _option("stream a Hub dataset, and don't download it whole", False)
    max_documents: int | None = _option("read at most this many documents of each split")
    rules: str | None = _option("prose, lines or code; by default chosen from the corpus")
    tokenizer: str | Path | None = _option("a tokenizer's name or folder; by default a BPE is trained")
    vocab_size: int | None = _option("the size of the BPE to train")

    num_hidden_layers: int | None = _option("layers")
    num_attention_heads: int | None = _option("heads")
    hidden_size: int | None = _option("width")
    indexing: str | None = _option("running (the default) or nested")
    paragraph_source: str | None = _option("text, random or periodic, in place of the variant's")
    paragraph_top_frequency: float | None = _option("the fastest paragraph pair, in radians per paragraph")
    model: dict[str, Any] = field(default_factory=dict, metadata={"help": "any other HRopeConfig field"})

    context: int | None = _option("tokens in a window")
    batch_size: int | None = _option("windows in a step, over all devices and accumulation")
    max_steps: int | None = _option("optimizer steps")
    learning_rate: float | None = _option("the peak rate, before cosine decay")
    warmup_steps: int | None = _option("steps of linear warm-up")
    weight_decay: float = _option("AdamW's weight decay", 0.1)
    momenta_learning_rate: float = _option("the peak rate of a learned rotary matrix", 3e-3)
    ramp_to: float | None = _option(
        "ramp the fastest paragraph pair to this many radians per paragraph; by default 0.1 for a model "
        "converted in axial mode, and 0 means no ramp"
    )
    ramp_sentences_to: float | None = _option("ramp the fastest sentence pair too, to this many radians")
    ramp_steps: int | None = _option("the length of the ramp; by default half of the run")
    save_steps: int | None = _option("keep a checkpoint every this many steps")
    max_eval_windows: int | None = _option("score at most this many held-out windows, evenly spread")
    trainer: dict[str, Any] = field(
        default_factory=dict, metadata={"help": "any other TrainingArguments field"}
    )

    def __post_init__(self) -> None:
        if self.variant is not None:
            variant_fields(self.variant)
        for name in ("indexing", "paragraph_source"):
            if getattr(self, name) is not None:
                check_choice(name, getattr(self, name))
        if self.preset is not None and self.preset not in SIZES:
            raise ValueError(f"Unknown preset {self.preset!r}. Choose one of: {', '.join(SIZES)}.")
        for name in COUNTS:
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
        for name in (
            "learning_rate",
            "momenta_learning_rate",
            "ramp_to",
            "ramp_sentences_to",
            "seed",
            "weight_decay",
        ):
            if not (getattr(self, name) or 0) >= 0:
                raise ValueError(f"{name} can't be negative, and is {getattr(self, name)}.")
        if self.from_checkpoint is not None:
            fixed = [name for name in FROM_SCRATCH_FIELDS if getattr(self, name) is not None]
            if fixed:
                raise ValueError(f"The checkpoint fixes {', '.join(fixed)}. Leave that out when fine-tuning.")
        if self.tokenizer is not None and self.vocab_size is not None:
            raise ValueError("vocab_size is the size of a new BPE. Leave it out when you give a tokenizer.")

    def resolved(self) -> "TrainConfig":
        """A copy with the preset's values filled in."""
        defaults = dict(FINE_TUNING if self.from_checkpoint is not None else SIZES[self.preset or "small"])
        if self.tokenizer is not None or self.vocab_size is not None:
            defaults.pop("tokenizer", None)
            defaults.pop("vocab_size", None)
        if self.max_steps is not None:
            # A shortened run keeps the preset's share of warm-up.
            scaled = defaults["warmup_steps"] * self.max_steps // defaults["max_steps"]
            defaults["warmup_steps"] = min(defaults["warmup_steps"], scaled)
        return dataclasses.replace(
            self, **{name: value for name, value in defaults.items() if getattr(self, name) is None}
        )

    def to_dict(self) -> dict[str, Any]:
        """The settings that decide the result, with no local paths."""
        record = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        del record["out"], record["resume"]
        for name in ("data", "from_checkpoint", "tokenizer"):
            if record[name] is not None:
                record[name] = public_name(record[name])
        record["trainer"] = {
            name: public_name(value) if isinstance(value, str | Path) and Path(value).is_absolute() else value
            for name, value in self.trainer.items()
        }
        return record
