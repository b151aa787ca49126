"""A pretrained RoPE checkpoint to hRoPE."""

import copy
import math
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import torch
from huggingface_hub import ModelCard, snapshot_download
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from .core.checkpoints import load_config, load_model
from .core.options import check_among, checks_keywords
from .core.public_names import public_name
from .core.types import Checkpoint, DType, Record, TokenizerSource
from .model.configuration_hrope import Conversion, rotary_size
from .model.families import FAMILIES
from .model.modeling_hrope import model_class
from .model.rotary import HRopeRotary
from .model.segmenter_rules import Rules
from .model.source_license import FILES, is_license_name
from .model.tokenization_hrope import HRopeTokenizer
from .model.variants import ParagraphSource

if TYPE_CHECKING:
    from .data import Source

# Tokens in a paragraph and in a sentence where no corpus is given: round figures for English prose.
DEFAULT_UNIT_TOKENS = (120.0, 25.0)
# The sample of a corpus on which the unit lengths are measured.
DENSITY_DOCUMENTS = 1000
CONTEXT = 1024
LICENSE_KEYS = ("license", "license_name", "license_link")
LICENSE_WORDS = ("licen", "notice", "copying", "policy", "terms")


@checks_keywords
def convert(
    source: Checkpoint,
    mode: Conversion = "axial",
    corpus: "Source | None" = None,
    paragraph_source: ParagraphSource = "text",
    *,
    tokenizer: TokenizerSource | None = None,
    rules: Rules | None = None,
    paragraph_markers: list[str] | None = None,
    dtype: DType = "auto",
    revision: str | None = None,
) -> tuple[PreTrainedModel, HRopeTokenizer]:
    """Return an hRoPE copy of a pretrained model, and its bound tokenizer.

    docs/conversion.md lists the families that convert.

    Args:
        source: A Hub name, a folder or a live causal language model, which is left as it is.
        mode: `"axial"` hands the slowest quarter of the rotary pairs to sentences and paragraphs. `"exact"`
            keeps the source's logits, and adds the two levels at zero, to be learned.
        corpus: Text on which to measure the length of paragraphs and sentences. Without it they are taken
            as 120 and 25 tokens.
        paragraph_source: `"text"`, or a control: `"random"` or `"periodic"`.
        tokenizer: By default the source's own.
        rules: The segmenter's rules. By default chosen from the corpus, or `"prose"`.
        paragraph_markers: Tokens of the vocabulary that each open a paragraph. Conversion trains nothing, so
            it adds no token: give a new marker to `hrope train --from`.
    """
    check_among("mode", mode, get_args(Conversion))
    live: PreTrainedModel | None = source if isinstance(source, torch.nn.Module) else None
    name = str(source) if live is None else live.config.name_or_path
    stock_config = live.config if live is not None else load_config(name, revision=revision)
    converted_class = _converted_class(stock_config)
    if tokenizer is None and not name:
        raise ValueError("This model wasn't loaded from a checkpoint, so pass its tokenizer: tokenizer=...")
    if tokenizer is None:
        tokenizer = HRopeTokenizer.wrap(name, revision=revision)
    tokenizer, unit_tokens = _measure(tokenizer, corpus, rules, paragraph_markers)

    fields = stock_config.to_dict()
    for key in ("model_type", "architectures", "auto_map", "_name_or_path", "transformers_version"):
        fields.pop(key, None)
    pairs = rotary_size(stock_config) // 2
    each = max(1, pairs // 8)
    if mode == "axial":
        fields.update(rotary_split=[each, each, pairs - 2 * each], conversion_unit_tokens=list(unit_tokens))
    config = converted_class.config_class(
        **fields,
        conversion=mode,
        rotary_layout="axial" if mode == "axial" else "mixed",
        paragraph_source=paragraph_source,
        mean_paragraph_tokens=unit_tokens[0],
        source_metadata=_source_metadata(name, revision),
    )

    stock = live if live is not None else load_model(name, dtype=dtype, revision=revision)
    if not hasattr(stock, "lm_head"):
        raise ValueError(f"convert needs a causal language model, not a {type(stock).__name__}.")
    # A live source keeps its own tensors. Tied ones are copied once, and stay tied.
    weights = copy.deepcopy(stock.state_dict()) if live is not None else stock.state_dict()
    weights.update(HRopeRotary(config).state_dict(prefix=f"{stock.base_model_prefix}.rotary_emb."))
    model = load_model(
        None,
        converted_class,
        config=config,
        state_dict=weights,
        dtype=stock.dtype if dtype == "auto" else dtype,
    )
    model.generation_config = copy.deepcopy(stock.generation_config)
    model.to(stock.device).bind_tokenizer(tokenizer)
    return model, tokenizer


def _converted_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    if hasattr(config, "rotary_layout"):
        raise ValueError("This is already an hRoPE checkpoint. Fine-tune it with `hrope train --from`.")
    if config.model_type not in FAMILIES:
        titles = ", ".join(family.title for family in FAMILIES.values())
        raise ValueError(f"Models of type {config.model_type!r} can't be converted. These can: {titles}.")
    if getattr(config, "quantization_config", None):
        raise ValueError(
            "A quantized model can't be converted. Convert the original, then quantize the result."
        )
    return model_class(config.model_type)


def _measure(
    tokenizer: TokenizerSource, corpus: "Source | None", rules: Rules | None, markers: list[str] | None
) -> tuple[HRopeTokenizer, tuple[float, float]]:
    """The wrapped tokenizer, and the mean tokens in a paragraph and in a sentence."""
    if corpus is None:
        rules = rules or getattr(tokenizer, "rules", "prose")
        return HRopeTokenizer.wrap(tokenizer, rules, paragraph_markers=markers), DEFAULT_UNIT_TOKENS
    from . import data
    from .data.rule_choice import default_rules, how_to_divide, rules_of

    split = "train" if data.has_splits(corpus) else None
    documents = data.load_corpus(corpus, split, max_documents=DENSITY_DOCUMENTS)
    # The converted model is bound to the rules, so any boundaries of the corpus's own don't count.
    documents = data.corpus.without_structure(documents)
    rules = rules or default_rules(documents, markers or ())
    tokenizer = HRopeTokenizer.wrap(tokenizer, rules, paragraph_markers=markers)
    density = data.measure_density(data.iter_windows(documents, tokenizer, CONTEXT))
    if not math.isfinite(density.mean_paragraph_tokens):
        raise ValueError(
            f"The corpus has no paragraph boundary under the rules {rules_of(tokenizer)!r}. "
            f"{how_to_divide(tokenizer)}."
        )
    return tokenizer, (density.mean_paragraph_tokens, density.mean_sentence_tokens)


def _source_metadata(name: str, revision: str | None) -> Record:
    """The source's Hub name and licence, for the model card of anything made from it."""
    if not name:
        return {}
    metadata: Record = {} if public_name(name) != name or Path(name).exists() else {"base_model": name}
    # With no readable card, the new card says that the licence is unknown.
    with suppress(OSError, ValueError):
        card = ModelCard.load(cached_file(name, "README.md", revision=revision)).data.to_dict()
        metadata |= {key: card[key] for key in LICENSE_KEYS if card.get(key)}
    link = str(metadata.get("license_link", ""))
    if files := _license_files(name, revision, Path(link).name):
        metadata[FILES] = files
        if metadata.get("license") == "other":
            # The Hub takes these two names for a link to a file of the repository.
            for file in sorted(files.keys() & {"LICENSE", "LICENSE.md"}):
                metadata.setdefault("license_link", file)
    elif metadata.get("license") == "other" and "://" not in link:
        warnings.warn(
            f"{name} has a licence of its own, but no licence file was found, so the converted model lacks "
            "one. Add it before you share the model.",
            stacklevel=3,
        )
    return metadata


def _license_files(name: str, revision: str | None, linked: str) -> dict[str, str]:
    """The files that a licence may ask to be passed on, with the one that the card links to."""
    words = ["".join(f"[{letter}{letter.upper()}]" for letter in word) for word in LICENSE_WORDS]
    patterns = [*(f"*{word}*" for word in words), *filter(None, [linked])]
    folder = Path(name)
    if not folder.is_dir():
        # Without a connection, the cache serves what it has.
        with suppress(OSError, ValueError):
            snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")
        try:
            folder = Path(cached_file(name, "config.json", revision=revision)).parent
        except OSError:
            return {}  # A live model, whose folder is gone.
    found = sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
    return {path.name: path.read_bytes().decode("latin-1") for path in found if is_license_name(path.name)}
