"""A pretrained RoPE checkpoint to hRoPE."""

import copy
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard
from transformers.utils import cached_file

from .core.checkpoints import load_config, load_model
from .core.folders import claim_folder
from .core.public_names import public_name
from .core.safe_writes import write_json
from .model.modeling_hrope import FAMILIES
from .model.rotary import PARAGRAPH_ROW, HRopeRotary
from .model.tokenization_hrope import HRopeTokenizer

# Tokens in a paragraph and in a sentence where no corpus is given: round figures for English prose.
DEFAULT_UNIT_TOKENS = (120.0, 25.0)
# The sample of a corpus on which the unit lengths are measured.
DENSITY_DOCUMENTS = 1000
CONTEXT = 1024
LICENSE_KEYS = ("license", "license_name", "license_link")


def convert(
    source: Any,
    mode: str = "axial",
    corpus: Any = None,
    paragraph_source: str = "text",
    *,
    tokenizer: Any = None,
    rules: str | None = None,
    dtype: torch.dtype | str = "auto",
    revision: str | None = None,
) -> tuple[Any, HRopeTokenizer]:
    """Return an hRoPE copy of a Llama, Mistral, Qwen2 or Qwen3 model, and its bound tokenizer.

    Args:
        source: A Hub name, a folder or a live causal language model, which is left as it is.
        mode: `"axial"` hands the slowest quarter of the rotary pairs to sentences and paragraphs. `"exact"`
            keeps the source's logits, and adds the two levels at zero, to be learned.
        corpus: Text on which to measure the length of paragraphs and sentences. Without it they are taken
            as 120 and 25 tokens.
        paragraph_source: `"text"`, or a control: `"random"` or `"periodic"`.
        tokenizer: By default the source's own.
        rules: The segmenter's rules. By default chosen from the corpus, or `"prose"`.
    """
    if mode not in ("axial", "exact"):
        raise ValueError(f"Unknown mode {mode!r}. Choose 'axial' or 'exact'.")
    is_live = isinstance(source, torch.nn.Module)
    name = source.config.name_or_path if is_live else str(source)
    stock_config = source.config if is_live else load_config(name, revision=revision)
    model_class = _family(stock_config)
    if tokenizer is None and not name:
        raise ValueError("This model wasn't loaded from a checkpoint, so pass its tokenizer: tokenizer=...")
    if tokenizer is None:
        tokenizer = HRopeTokenizer.wrap(name, revision=revision)
    tokenizer, unit_tokens = _measure(tokenizer, corpus, rules)

    fields = stock_config.to_dict()
    for key in ("model_type", "architectures", "auto_map", "_name_or_path", "transformers_version"):
        fields.pop(key, None)
    pairs = (fields.get("head_dim") or fields["hidden_size"] // fields["num_attention_heads"]) // 2
    each = max(1, pairs // 8)
    if mode == "axial":
        fields.update(rotary_split=[each, each, pairs - 2 * each], conversion_unit_tokens=list(unit_tokens))
    config = model_class.config_class(
        **fields,
        conversion=mode,
        rotary_layout="axial" if mode == "axial" else "mixed",
        paragraph_source=paragraph_source,
        mean_paragraph_tokens=unit_tokens[0],
        source_metadata=_source_metadata(name, revision),
    )

    stock = source if is_live else load_model(name, dtype=dtype, revision=revision)
    if not hasattr(stock, "lm_head"):
        raise ValueError(f"convert needs a causal language model, not a {type(stock).__name__}.")
    # A live source keeps its own tensors. Tied ones are copied once, and stay tied.
    weights = copy.deepcopy(stock.state_dict()) if is_live else stock.state_dict()
    weights.update(HRopeRotary(config).state_dict(prefix="model.rotary_emb."))
    model = load_model(
        None, model_class, config=config, state_dict=weights, dtype=stock.dtype if dtype == "auto" else dtype
    )
    model.generation_config = copy.deepcopy(stock.generation_config)
    model.to(stock.device).bind_tokenizer(tokenizer)
    return model, tokenizer


def _family(config: Any) -> Any:
    if hasattr(config, "rotary_layout"):
        raise ValueError("This is already an hRoPE checkpoint. Fine-tune it with `hrope train --from`.")
    if config.model_type not in FAMILIES:
        raise ValueError(
            f"Models of type {config.model_type!r} can't be converted. The supported families are Llama, "
            "Mistral, Qwen2 and Qwen3."
        )
    if getattr(config, "quantization_config", None):
        raise ValueError(
            "A quantized model can't be converted. Convert the original, then quantize the result."
        )
    return FAMILIES[config.model_type]


def _measure(tokenizer: Any, corpus: Any, rules: str | None) -> tuple[HRopeTokenizer, tuple[float, float]]:
    """The wrapped tokenizer, and the mean tokens in a paragraph and in a sentence."""
    if corpus is None:
        rules = rules or getattr(tokenizer, "rules", "prose")
        return HRopeTokenizer.wrap(tokenizer, rules=rules), DEFAULT_UNIT_TOKENS
    from . import data

    split = "train" if data.has_splits(corpus) else None
    documents = data.load_corpus(corpus, split, max_documents=DENSITY_DOCUMENTS)
    # The converted model is bound to the rules, so any boundaries of the corpus's own don't count.
    documents = documents.select_columns(["id", "text"])
    tokenizer = HRopeTokenizer.wrap(tokenizer, rules=rules or data.choose_rules(documents))
    density = data.measure_density(data.iter_windows(documents, tokenizer, CONTEXT))
    if not math.isfinite(density.mean_paragraph_tokens):
        raise ValueError(
            f"The corpus has no paragraph boundary under the {tokenizer.rules!r} rules. If each line is a "
            "paragraph, pass --rules lines."
        )
    return tokenizer, (density.mean_paragraph_tokens, density.mean_sentence_tokens)


def _source_metadata(name: str, revision: str | None) -> dict[str, str]:
    """The source's Hub name and licence, for the model card of anything made from it."""
    if not name:
        return {}
    metadata = {} if public_name(name) != name or Path(name).exists() else {"base_model": name}
    try:
        card = ModelCard.load(cached_file(name, "README.md", revision=revision)).data.to_dict()
    except (OSError, ValueError):
        return metadata  # With no readable card, the new card says that the licence is unknown.
    return {**metadata, **{key: card[key] for key in LICENSE_KEYS if card.get(key)}}


@dataclass(kw_only=True)
class ConvertConfig:
    """Convert a pretrained Llama, Mistral, Qwen2 or Qwen3 model to hRoPE."""

    checkpoint: str = field(metadata={"help": "a Hub name or a folder", "positional": True})
    out: str = field(metadata={"help": "the folder for the new checkpoint"})
    mode: str = field(default="axial", metadata={"help": "axial (the default) or exact"})
    paragraph_source: str = field(default="text", metadata={"help": "text (the default), random or periodic"})
    data: str | None = field(
        default=None,
        metadata={
            "help": "a corpus: measures paragraph lengths, and the loss before and after",
            "alias": "--corpus",
        },
    )
    text_column: str | None = field(default=None, metadata={"help": "the column that holds the text"})
    rules: str | None = field(default=None, metadata={"help": "prose, lines or code"})
    context: int = field(default=CONTEXT, metadata={"help": "tokens in each scored window (1024)"})
    max_eval_windows: int = field(
        default=16, metadata={"help": "held-out windows to score, evenly spread (16)"}
    )
    revision: str | None = field(default=None, metadata={"help": "a branch, tag or commit of a Hub model"})


def run_conversion(config: ConvertConfig) -> Path:
    """Convert, measure the cost if there is a corpus, and save with `conversion.json`."""
    out = claim_folder(config.out)
    corpus = held_out = None
    if config.data is not None:
        from . import data

        reading: dict[str, Any] = {"text_column": config.text_column, "max_documents": DENSITY_DOCUMENTS}
        has_splits = data.has_splits(config.data, text_column=config.text_column)
        corpus = data.load_corpus(config.data, "train" if has_splits else None, **reading)
        held_out = data.load_held_out(config.data, **reading) if has_splits else corpus
    model, tokenizer = convert(
        config.checkpoint,
        config.mode,
        corpus,
        config.paragraph_source,
        rules=config.rules,
        revision=config.revision,
    )
    record: dict[str, Any] = {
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
        f"Converted to {model.config.variant_name}, with the {tokenizer.rules} rules. Fastest turn: "
        f"{record['fastest_paragraph_turn']:.3g} rad per paragraph. Saved in {out}\n"
        "The new channels are nearly idle until `hrope train --from` wakes them."
    )
    return out


def _measure_cost(config: ConvertConfig, model: Any, tokenizer: Any, documents: Any) -> dict[str, Any]:
    from . import data
    from .training.metrics import evenly_spread, mean_loss

    context = min(config.context, model.config.max_position_embeddings)
    documents = documents.select_columns(["id", "text"])
    windows = data.make_windows(documents, tokenizer, context)
    print(data.describe_corpus(documents, tokenizer.rules, data.measure_density(windows)))
    windows = evenly_spread(windows, config.max_eval_windows)
    # In float32: half precision's own error is larger than the cost being measured.
    before = mean_loss(load_model(config.checkpoint, dtype=torch.float32, revision=config.revision), windows)
    after = mean_loss(copy.deepcopy(model).float(), windows)
    print(
        f"Loss over {after['tokens']:,} tokens: {before['token_loss']:.4f} nats before, "
        f"{after['token_loss']:.4f} "
        f"after ({after['token_loss'] - before['token_loss']:+.4f})."
    )
    return {
        "data": public_name(config.data),
        "tokens": after["tokens"],
        "loss_before": before["token_loss"],
        "loss_after": after["token_loss"],
    }
