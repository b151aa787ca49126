"""`hrope convert`: convert, say what it cost, and save."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from datasets import Dataset
from transformers import PreTrainedModel

from hrope_hf.convert import CONTEXT, DENSITY_DOCUMENTS, convert
from hrope_hf.core.checkpoints import load_model
from hrope_hf.core.folders import claimed
from hrope_hf.core.public_names import public_name
from hrope_hf.core.safe_writes import write_json
from hrope_hf.core.types import Record
from hrope_hf.data import (
    describe_corpus,
    has_splits,
    load_corpus,
    load_held_out,
    make_windows,
    measure_density,
)
from hrope_hf.data.corpus import without_structure
from hrope_hf.data.options import RuleOptions, TextOptions
from hrope_hf.data.rule_choice import rules_of
from hrope_hf.model.configuration_hrope import Conversion
from hrope_hf.model.tokenization_hrope import HRopeTokenizer
from hrope_hf.model.variants import PARAGRAPH_ROW, ParagraphSource
from hrope_hf.training.metrics import evenly_spread, mean_loss

from .flags import parse_config


@dataclass(kw_only=True)
class ConvertConfig(TextOptions, RuleOptions):
    """Convert a pretrained model to hRoPE. docs/conversion.md lists the families that convert."""

    checkpoint: str = field(metadata={"help": "a Hub name or a folder", "positional": True})
    out: str = field(metadata={"help": "the folder for the new checkpoint"})
    mode: Conversion = field(default="axial", metadata={"help": "axial (the default) or exact"})
    paragraph_source: ParagraphSource = field(
        default="text", metadata={"help": "text (the default), random or periodic"}
    )
    data: str | None = field(
        default=None,
        metadata={
            "help": "a corpus: measures paragraph lengths, and the loss before and after",
            "alias": "--corpus",
        },
    )
    context: int = field(default=CONTEXT, metadata={"help": "tokens in each scored window (1024)"})
    max_eval_windows: int = field(
        default=16, metadata={"help": "held-out windows to score, evenly spread (16)"}
    )
    revision: str | None = field(default=None, metadata={"help": "a branch, tag or commit of a Hub model"})


def run_conversion(config: ConvertConfig) -> Path:
    """Convert, measure the cost if there is a corpus, and save with `conversion.json`."""
    with claimed(config.out) as out:
        _convert_into(out, config)
    return out


def _convert_into(out: Path, config: ConvertConfig) -> None:
    corpus = held_out = None
    if config.data is not None:
        reading: Record = {**config.reading(), "max_documents": DENSITY_DOCUMENTS}
        is_split = has_splits(config.data, **config.reading())
        corpus = load_corpus(config.data, "train" if is_split else None, **reading)
        held_out = load_held_out(config.data, **reading) if is_split else corpus
    model, tokenizer = convert(
        config.checkpoint,
        config.mode,
        corpus,
        config.paragraph_source,
        rules=config.rules,
        paragraph_markers=config.markers(),
        revision=config.revision,
    )
    record: Record = {
        "record_version": 1,
        "source": public_name(config.checkpoint),
        "mode": config.mode,
        "fastest_paragraph_turn": float(model.get_momenta()[PARAGRAPH_ROW].abs().max()),
    }
    if held_out is not None:
        record.update(_measure_cost(config, model, tokenizer, held_out))
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
    write_json(out / "conversion.json", record)
    print(
        f"Converted to {model.config.variant_name}, with the rules {rules_of(tokenizer)!r}. Fastest turn: "
        f"{record['fastest_paragraph_turn']:.3g} rad per paragraph. Saved in {out}\n"
        "The new channels are nearly idle until `hrope train --from` wakes them."
    )


def _measure_cost(
    config: ConvertConfig, model: PreTrainedModel, tokenizer: HRopeTokenizer, documents: Dataset
) -> Record:
    context = min(config.context, model.config.max_position_embeddings)
    documents = without_structure(documents)
    windows = make_windows(documents, tokenizer, context)
    print(describe_corpus(documents, rules_of(tokenizer), measure_density(windows)))
    windows = evenly_spread(windows, config.max_eval_windows)
    # In float32: half precision's own error is larger than the cost being measured.
    before = mean_loss(load_model(config.checkpoint, dtype=torch.float32, revision=config.revision), windows)
    after = mean_loss(copy.deepcopy(model).float(), windows)
    print(
        f"Loss over {after['tokens']:,} tokens: {before['token_loss']:.4f} nats before, "
        f"{after['token_loss']:.4f} after ({after['token_loss'] - before['token_loss']:+.4f})."
    )
    return {
        "data": public_name(config.data),
        "tokens": after["tokens"],
        "loss_before": before["token_loss"],
        "loss_after": after["token_loss"],
    }


def main(arguments: Sequence[str]) -> None:
    run_conversion(parse_config(ConvertConfig, "convert", arguments))
