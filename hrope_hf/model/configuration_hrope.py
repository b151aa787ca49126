"""The hRoPE configuration: a stock decoder's fields, plus those that choose M and the coordinates."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from huggingface_hub.dataclasses import strict
from transformers import LlamaConfig, MistralConfig, Qwen2Config, Qwen3Config

FORMAT_VERSION = 1

# name: (rotary_layout, paragraph_source)
VARIANTS = {
    "hrope_axial": ("axial", "text"),
    "rand_axial": ("axial", "random"),
    "period_axial": ("axial", "periodic"),
    "sent_axial": ("sentence", "text"),
    "flat": ("flat", "text"),
    "hrope_mixed": ("mixed", "text"),
    "nope": ("none", "text"),
}
CHOICES = {
    "rotary_layout": ("axial", "sentence", "flat", "mixed", "none"),
    "paragraph_source": ("text", "random", "periodic"),
    "indexing": ("running", "nested"),
    "conversion": (None, "axial", "exact"),
}
POSITIVE_FIELDS = (
    "paragraph_base",
    "sentence_base",
    "paragraph_top_frequency",
    "sentence_top_frequency",
    "token_top_frequency",
)


def check_choice(field: str, value: object) -> None:
    if value not in CHOICES[field]:
        raise ValueError(f"Unknown {field} {value!r}. Choose one of {list(CHOICES[field])}.")


def variant_fields(variant: str) -> dict[str, str]:
    """The config fields that a variant's name stands for."""
    if variant not in VARIANTS:
        raise ValueError(f"Unknown variant {variant!r}. Choose one of: {', '.join(VARIANTS)}.")
    layout, source = VARIANTS[variant]
    return {"rotary_layout": layout, "paragraph_source": source}


@dataclass(kw_only=True, repr=False, eq=False)
class HRopeConfigMixin:
    """The fields that every hRoPE family adds to its stock config. `HRopeConfig` describes them."""

    rotary_layout: str = "axial"
    paragraph_source: str = "text"
    indexing: str = "running"
    mean_paragraph_tokens: float | int | None = None
    control_seed: int = 0
    rotary_split: list[int] | tuple[int, ...] | None = None
    paragraph_base: float | int = 100.0
    sentence_base: float | int = 1000.0
    paragraph_top_frequency: float | int = 1.0
    sentence_top_frequency: float | int = 1.0
    token_top_frequency: float | int = 1.0
    learned_scales: list[float | int] | tuple[float | int, ...] = (1.0, 0.25, 0.01)
    conversion: str | None = None
    conversion_unit_tokens: list[float | int] | tuple[float | int, ...] | None = None
    source_metadata: dict | None = None
    rules: str | None = None
    segmenter_shape: list[int] | None = None
    format_version: int = FORMAT_VERSION

    _auto_class: ClassVar[str] = "AutoConfig"

    def __post_init__(self: Any, **kwargs: Any) -> None:
        if "variant" in kwargs:
            raise ValueError("`variant` is not a config field. Use `HRopeConfig.from_variant(name, ...)`.")
        super().__post_init__(**kwargs)  # type: ignore[misc]
        pairs = self.rotary_pairs
        if self.rotary_split is None:
            each = pairs // 4
            self.rotary_split = [each, each, pairs - 2 * each]
        # Lists, so that a config equals its saved copy.
        self.rotary_split = list(self.rotary_split)
        self.learned_scales = list(self.learned_scales)
        family = type(self).__name__.removesuffix("Config")
        if type(self).__module__ == __name__:
            self.auto_map = {
                "AutoConfig": f"configuration_hrope.{family}Config",
                "AutoModel": f"modeling_hrope.{family}Model",
                "AutoModelForCausalLM": f"modeling_hrope.{family}ForCausalLM",
                "AutoModelForSequenceClassification": f"modeling_hrope.{family}ForSequenceClassification",
            }
        self.check()

    @classmethod
    def from_variant(cls, variant: str, **fields: Any) -> Self:
        """The config of a named variant, such as `"rand_axial"`. Other keywords are config fields."""
        named = variant_fields(variant)
        for name, value in named.items():
            if fields.get(name, value) != value:
                raise ValueError(
                    f"The variant {variant!r} means {name}={value!r}, but {fields[name]!r} was given. "
                    f"For another combination, call {cls.__name__}(...) with both fields."
                )
        return cls(**{**fields, **named})

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # Before the fields are parsed: a newer format may have changed their types.
        _check_format(config_dict.get("format_version", FORMAT_VERSION))
        return super().from_dict(config_dict, **kwargs)  # type: ignore[misc]

    @property
    def rotary_pairs(self: Any) -> int:
        return (getattr(self, "head_dim", None) or self.hidden_size // self.num_attention_heads) // 2

    @property
    def has_paragraph_channel(self) -> bool:
        return self.rotary_layout in ("axial", "mixed")

    @property
    def variant_name(self) -> str:
        """The variant's name. Controls of a learned M are `rand_mixed` and `period_mixed`."""
        if not self.has_paragraph_channel:
            return {"sentence": "sent_axial", "flat": "flat", "none": "nope"}[self.rotary_layout]
        prefix = {"text": "hrope", "random": "rand", "periodic": "period"}[self.paragraph_source]
        return f"{prefix}_{self.rotary_layout}"

    def check(self) -> None:
        """Raise `ValueError` if the fields contradict each other. Models call it again, after overrides."""
        _check_format(self.format_version)
        for name in CHOICES:
            check_choice(name, getattr(self, name))
        for name in POSITIVE_FIELDS:
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be a positive number, not {getattr(self, name)}.")
        if self.mean_paragraph_tokens is not None and not 1 <= self.mean_paragraph_tokens < math.inf:
            raise ValueError(f"mean_paragraph_tokens must be at least 1, not {self.mean_paragraph_tokens}.")
        if len(self.learned_scales) != 3:
            raise ValueError("learned_scales needs three numbers: paragraph, sentence and token.")
        if self.indexing == "nested" and (self.rotary_layout in ("flat", "sentence") or self.conversion):
            reason = "a converted model" if self.conversion else f"the {self.rotary_layout!r} layout"
            raise ValueError(
                f"indexing='nested' can't be used with {reason}, which needs coordinates that run "
                "through the text. Use indexing='running'."
            )
        if self.conversion == "axial" and len(self.conversion_unit_tokens or ()) != 2:
            raise ValueError("conversion='axial' needs conversion_unit_tokens. Use hrope_hf.convert.")
        self._check_rotary()

    def _check_rotary(self: Any) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) must be a multiple of num_key_value_heads "
                f"({self.num_key_value_heads})."
            )
        rope_type = self.rope_parameters["rope_type"]
        if rope_type == "longrope" or "dynamic" in rope_type:
            raise ValueError(
                f"rope_type {rope_type!r} changes its frequencies with the length of the input, and hRoPE "
                "has one fixed matrix. Use a model with default, linear, llama3 or yarn RoPE."
            )
        if self.rope_parameters.get("partial_rotary_factor", 1.0) != 1.0:
            raise ValueError("hRoPE rotates the whole head. Remove partial_rotary_factor.")
        if self.rotary_layout in ("flat", "none") or self.conversion == "exact":
            return
        if rope_type != "default" and not self.conversion:
            raise ValueError(
                f"rope_type {rope_type!r} scales a pretrained model's frequencies. Use the default type for "
                "a new model, or hrope_hf.convert for a pretrained one."
            )
        split, pairs = list(self.rotary_split), self.rotary_pairs
        if len(split) != 3 or min(split) < 1 or sum(split) != pairs:
            raise ValueError(
                f"A head of dimension {2 * pairs} has {pairs} rotary pairs, which can't be split as {split} "
                "among paragraph, sentence and token. Give a rotary_split that has at least one pair for "
                f"each and sums to {pairs}, or use a larger head (head_dim of 8 or more for the "
                "default split)."
            )


def _check_format(version: object) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has hRoPE format version {version}, and this code reads up to "
            f"{FORMAT_VERSION}. Upgrade hrope_hf."
        )


@strict
class HRopeConfig(HRopeConfigMixin, LlamaConfig):
    """A Llama decoder rotated by (paragraph, sentence, token) coordinates.

    It takes every field of `LlamaConfig`, and:

    Args:
        rotary_layout: Sets M. `"axial"` gives each level its own pairs, `"sentence"` is axial without the
            paragraph block, `"flat"` is stock RoPE, `"mixed"` is learned, and `"none"` is zero.
        paragraph_source: `"text"`, or one of the controls `"random"` and `"periodic"`.
        indexing: `"running"`, or `"nested"` to restart sentences in each paragraph and tokens in each
            sentence.
        mean_paragraph_tokens: The paragraph length of the controls.
        control_seed: Seeds the random control's labels in eval mode.
        rotary_split: Pairs for paragraph, sentence and token. By default a quarter, a quarter and the rest.
        paragraph_base, sentence_base: Bases of the geometric ladders. The token ladder's is `rope_theta`.
        paragraph_top_frequency, sentence_top_frequency, token_top_frequency: Each ladder's fastest turn,
            in radians per step of its coordinate.
        learned_scales: How far an optimizer step moves each row of a learned M. A text spans far more
            tokens than paragraphs, so an equal step would scramble the token row.
        conversion, conversion_unit_tokens: Set by `convert`: its mode, and the mean tokens in a paragraph
            and in a sentence by which it scaled the source's frequencies.
        source_metadata: Set by `convert`: the source's `base_model` name and licence, for model cards.
        rules, segmenter_shape: Set by `bind_tokenizer`.
        format_version: The checkpoint format. A newer one than this code knows is refused.
    """

    model_type = "hrope"


@strict
class HRopeMistralConfig(HRopeConfigMixin, MistralConfig):
    """hRoPE on a Mistral decoder. See `HRopeConfig`."""

    model_type = "hrope_mistral"


@strict
class HRopeQwen2Config(HRopeConfigMixin, Qwen2Config):
    """hRoPE on a Qwen2 decoder. See `HRopeConfig`."""

    model_type = "hrope_qwen2"


@strict
class HRopeQwen3Config(HRopeConfigMixin, Qwen3Config):
    """hRoPE on a Qwen3 decoder. See `HRopeConfig`."""

    model_type = "hrope_qwen3"
