"""The settings of a study, and its presets."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hrope_hf.analysis.subject.settings import Settings
from hrope_hf.core.options import check_list, option
from hrope_hf.core.public_names import public_name
from hrope_hf.model.configuration_hrope import variant_fields
from hrope_hf.training import TrainConfig

from .measurement import MeasuringConfig

_CODE = {"code": "python-stdlib"}
_CORE_ANALYSES = ["depth", "merge", "split", "pooled"]
_ALL_EXPERIMENTS = [*_CORE_ANALYSES, "shuffle", "substitute", "corpus_statistics"]

# Each also takes the size and schedule of the same name in training/presets.py. Depth gets the most
# windows: it takes one pass for each, and unlike the edits it has no paired comparison to cancel its noise.
PRESETS: dict[str, dict[str, Any]] = {
    "demo": {
        "data": _CODE,
        "variants": ["hrope_axial", "rand_axial"],
        "seeds": [0],
        "analyses": _CORE_ANALYSES,
        "max_documents": 100,
        "max_windows_per_document": 1,
        "window_limits": {"depth": 12},
    },
    "small": {
        "data": _CODE,
        "variants": ["hrope_axial", "rand_axial", "flat"],
        "seeds": [0, 1, 2],
        "analyses": _ALL_EXPERIMENTS,
        "max_documents": 150,
        "max_windows_per_document": 3,
        "window_limits": {"depth": 16},
    },
    "paper": {
        "data": {
            "wikitext2": "Salesforce/wikitext:wikitext-2-raw-v1",
            "openwebtext": "Skylion007/openwebtext",
            **_CODE,
        },
        "variants": ["hrope_axial", "rand_axial", "period_axial", "sent_axial", "flat"],
        "seeds": [0, 1, 2],
        "analyses": _ALL_EXPERIMENTS,
        "max_documents": 500,
        "max_windows_per_document": 4,
        "window_limits": {"depth": 16},
        # A run takes 80,000 windows, and a document gives at least one: the other 8 million stay on the Hub.
        "per_corpus": {
            "openwebtext": {
                "streaming": True,
                "max_documents": 80_000,
                "max_held_out_documents": 2000,
                "max_eval_windows": 2000,
            }
        },
    },
}

# Fields of TrainConfig that a study has under the same name.
TRAINING_FLAGS = (
    "max_steps",
    "context",
    "batch_size",
    "learning_rate",
    "num_hidden_layers",
    "num_attention_heads",
    "hidden_size",
    "tokenizer",
    "vocab_size",
    "indexing",
    "save_steps",
    "rules",
    "text_column",
)
# What differs from run to run, and the study's field for it.
_SET_BY_STUDY = {
    "data": "--data",
    "out": "--out",
    "variant": "--variants",
    "paragraph_source": "--variants",
    "seed": "--seeds",
    "resume": "--resume",
    "preset": "--preset",
}
# No dot, so that it can't be one of the study's own files, and nothing that a file system refuses.
_FOLDER_NAME = re.compile(r"\w[\w-]{0,63}")
_RESERVED = re.compile(r"figures|tables|logs|con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)


@dataclass(kw_only=True)
class StudyConfig(MeasuringConfig):
    """Train variants × seeds × corpora, measure them on held-out text, and write a report.

    A field left at None takes the preset's value.
    """

    preset: str = option("demo, small (the default) or paper", "small")
    data: dict[str, Any] | None = field(
        default=None, metadata={"help": "a corpus: a name, and a file, folder, Hub dataset or python-stdlib"}
    )
    variants: list[str] | None = field(
        default=None,
        metadata={"help": "hrope_axial, rand_axial, period_axial, sent_axial, flat, hrope_mixed, nope"},
    )
    seeds: list[int] | None = field(
        default=None, metadata={"help": "the training seeds themselves, such as 0 1 2"}
    )
    top_frequencies: list[float] | None = field(
        default=None, metadata={"help": "train each variant that has a paragraph channel at each of these"}
    )
    dry_run: bool = option("print the plan and its cost, and do nothing", False)
    workers: int | None = option("runs at a time, each in a process of its own; by default one for each GPU")
    analysis_seed: int = option("seeds the sample of documents and the bootstrap, alike for all runs", 0)

    max_steps: int | None = option("optimizer steps")
    context: int | None = option("tokens in a window")
    batch_size: int | None = option("windows in a step")
    learning_rate: float | None = option("the peak rate")
    num_hidden_layers: int | None = option("layers")
    num_attention_heads: int | None = option("heads")
    hidden_size: int | None = option("width")
    tokenizer: str | None = option("a tokenizer's name or folder, in place of the preset's")
    vocab_size: int | None = option("the size of a BPE to train on each corpus")
    indexing: str | None = option("running (the default) or nested")
    save_steps: int | None = option("keep a checkpoint every this many steps, and give the depth at each")
    training: dict[str, Any] = field(
        default_factory=dict, metadata={"help": "any other TrainConfig field, for every run"}
    )
    per_corpus: dict[str, Any] = field(
        default_factory=dict,
        metadata={"help": "TrainConfig fields for one corpus, such as notes='{rules: lines}'"},
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.preset not in PRESETS:
            raise ValueError(f"Unknown preset {self.preset!r}. Choose one of: {', '.join(PRESETS)}.")
        if self.data is not None:
            _check_corpus_names(self.data)
        for name in ("variants", "seeds", "top_frequencies"):
            if getattr(self, name) is not None:
                check_list(name, getattr(self, name))
        for variant in self.variants or ():
            variant_fields(variant)
        if not all(type(seed) is int and 0 <= seed < 2**32 for seed in self.seeds or ()):
            raise ValueError(f"seeds are {self.seeds}. Give whole numbers from 0 to 2**32 - 1.")
        if not all(isinstance(f, int | float) and 0 < f < math.inf for f in self.top_frequencies or ()):
            raise ValueError(
                f"top_frequencies are {self.top_frequencies}. Give positive radians per paragraph."
            )
        if self.workers is not None and not (type(self.workers) is int and self.workers >= 1):
            raise ValueError(f"workers is {self.workers!r}. Give a whole number, 1 or more.")
        Settings(context=self.context, seed=self.analysis_seed)
        self._check_training("training", self.training)
        for name, fields in self.per_corpus.items():
            self._check_training(f"per_corpus[{name!r}]", fields)
        if twice := [
            name for name in TRAINING_FLAGS if name in self.training and getattr(self, name) is not None
        ]:
            raise ValueError(f"{twice[0]} is set both by itself and in `training`. Keep one.")

    def _check_training(self, place: str, fields: Any) -> None:
        if not isinstance(fields, Mapping):
            raise ValueError(f"{place} must map TrainConfig's fields to values, and is {fields!r}.")
        known = [item.name for item in dataclasses.fields(TrainConfig)]
        for name in fields:
            if name in _SET_BY_STUDY:
                raise ValueError(f"{place} can't set {name}. Use the study's {_SET_BY_STUDY[name]}.")
            if name not in known:
                choices = ", ".join(name for name in known if name not in _SET_BY_STUDY)
                raise ValueError(f"{place} has {name!r}, which TrainConfig lacks. Choose from: {choices}.")
        model = fields.get("model") or {}
        fixed = ["rotary_layout", "paragraph_source"] + ["paragraph_top_frequency"] * bool(
            self.top_frequencies
        )
        if clash := [name for name in fixed if name in fields or name in model]:
            raise ValueError(
                f"{place} sets {clash[0]} for every run, which would make the arms alike. Remove it."
            )

    def resolved(self) -> "StudyConfig":
        """A copy with the preset's values filled in."""
        preset = PRESETS[self.preset]
        values = {name: value for name, value in preset.items() if getattr(self, name) is None}
        if self.max_windows_per_document is None:
            values["window_limits"] = {**preset["window_limits"], **self.window_limits}
        data = self.data or preset["data"]
        if unknown := [name for name in self.per_corpus if name not in data]:
            raise ValueError(
                f"per_corpus has {unknown[0]!r}, and the corpora are {', '.join(data)}. Use one of those."
            )
        # A preset's options for a corpus belong to its source, under whatever name it is given.
        by_source = {preset["data"][name]: fields for name, fields in preset.get("per_corpus", {}).items()}
        per_corpus = {}
        for name, source in data.items():
            defaults = by_source.get(source, {}) if isinstance(source, str) else {}
            defaults = {key: value for key, value in defaults.items() if key not in self.training}
            if fields := {**defaults, **self.per_corpus.get(name, {})}:
                per_corpus[name] = fields
        return dataclasses.replace(self, **values, per_corpus=per_corpus)

    def to_dict(self) -> dict[str, Any]:
        data = self.data and {name: public_name(source) for name, source in self.data.items()}
        return {**super().to_dict(), "data": data}


def _check_corpus_names(data: Any) -> None:
    if not isinstance(data, Mapping) or not data:
        raise ValueError("data must map each corpus's name to its source, such as {'notes': 'notes.jsonl'}.")
    for name in data:
        if not isinstance(name, str) or not _FOLDER_NAME.fullmatch(name):
            raise ValueError(
                f"The corpus name {name!r} becomes a folder's. Use up to 64 letters, digits, '_' and '-', "
                "as in --data notes=SOURCE."
            )
        if _RESERVED.fullmatch(name):
            raise ValueError(f"The corpus name {name!r} is kept for another folder. Choose another name.")
    if len({name.casefold() for name in data}) < len(data):
        raise ValueError(
            f"The corpus names {list(data)} differ only in case, and may share a folder. Rename one."
        )
