"""The hRoPE models: stock transformers decoders, rotated by (paragraph, sentence, token) coordinates."""

import warnings
from typing import Any

import torch
import transformers
from huggingface_hub import metadata_update
from packaging.version import Version
from torch import nn
from transformers import (
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    LlamaModel,
    MistralForCausalLM,
    MistralForSequenceClassification,
    MistralModel,
    PreTrainedModel,
    Qwen2ForCausalLM,
    Qwen2ForSequenceClassification,
    Qwen2Model,
    Qwen3ForCausalLM,
    Qwen3ForSequenceClassification,
    Qwen3Model,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .backbone import HRopeBackboneMixin
from .binding import SegmenterTables
from .configuration_hrope import HRopeConfig, HRopeMistralConfig, HRopeQwen2Config, HRopeQwen3Config
from .generation_hrope import HRopeGenerationMixin
from .inputs import check_ids, is_padding_mask, make_chunk, token_tensor
from .rotary import HRopeRotary

# A checkpoint's copy of this file ignores the package's pins, and older versions give wrong logits
# without an error.
if Version(transformers.__version__).release < (5, 26):
    raise ImportError(
        f"hRoPE needs transformers 5.26 or later, and {transformers.__version__} is installed. "
        "Run `pip install -U transformers`."
    )

# What a tokenizer or a collator may return that has no bearing on coordinates.
OTHER_ENCODING_KEYS = {
    "assistant_masks",
    "labels",
    "length",
    "offset_mapping",
    "overflow_to_sample_mapping",
    "special_tokens_mask",
    "token_type_ids",
}


class HRopeMixin:
    """What the backbone and the language model share."""

    _keep_in_fp32_modules_strict = ("momenta", "momenta_bias", "attention_scaling")
    # Coordinates are worked out on the host, between two graphs.
    _can_compile_fullgraph = False

    def bind_tokenizer(self: Any, tokenizer: Any) -> None:
        """Store an `HRopeTokenizer`'s segmenter, so that the model derives ids from `input_ids` alone.

        The tables are saved with the weights. Bind again after adding tokens. `None` unbinds the model.
        """
        if tokenizer is not None and not hasattr(tokenizer, "get_segmenter"):
            raise ValueError(
                f"bind_tokenizer needs an HRopeTokenizer, not {type(tokenizer).__name__}. "
                "Use HRopeTokenizer.wrap(tokenizer)."
            )
        if tokenizer is not None and len(tokenizer) > self.config.vocab_size:
            raise ValueError(
                f"The tokenizer has {len(tokenizer)} tokens and the model only {self.config.vocab_size}. "
                "Call model.resize_token_embeddings(len(tokenizer)) first."
            )
        self._store_segmenter(None if tokenizer is None else tokenizer.get_segmenter())
        self.config.rules = None if tokenizer is None else tokenizer.rules

    def _store_segmenter(self: Any, segmenter: Any) -> None:
        tables = self.base_model.segmenter
        tables.set(segmenter, self.config.vocab_size, self.device)
        self.config.segmenter_shape = tables.shape

    def get_coordinates(
        self: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        paragraph_ids: torch.Tensor | None = None,
        sentence_ids: torch.Tensor | None = None,
        paragraph_source: str | None = None,
        **unused: Any,
    ) -> torch.Tensor:
        """What the model would be rotated by: int64 [batch, T, 3], as (paragraph, sentence, token).

        It takes a whole encoding as keywords. `paragraph_source` stands in for the config's, so `"text"`
        gives a control the true paragraphs.
        """
        if unknown := unused.keys() - OTHER_ENCODING_KEYS:
            raise ValueError(f"get_coordinates doesn't take {sorted(unknown)}.")
        shape = tuple(token_tensor(input_ids, None).shape)
        check_ids(paragraph_ids, sentence_ids, shape)
        if attention_mask is not None and not is_padding_mask(attention_mask):
            raise ValueError("get_coordinates needs the 2-D attention mask that the tokenizer returns.")
        chunk = make_chunk(shape, 0, input_ids, attention_mask, position_ids, paragraph_ids, sentence_ids)
        return self.base_model._compute(chunk, paragraph_source)[0].to(input_ids.device)

    def get_momenta(self: Any) -> torch.Tensor:
        """A copy of M: float32 [3, head_dim / 2], in radians per (paragraph, sentence, token)."""
        return self.base_model.rotary_emb.matrix().detach().clone()

    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> nn.Embedding:
        embeddings = super().resize_token_embeddings(*args, **kwargs)  # type: ignore[misc]
        segmenter = self.base_model.segmenter.get()
        if segmenter is not None:
            if self.config.vocab_size > len(segmenter.token_classes):
                warnings.warn(
                    "The model's segmenter treats the new tokens as ordinary word pieces. If any ends a "
                    "sentence, a paragraph or a turn, call model.bind_tokenizer(tokenizer) again.",
                    stacklevel=2,
                )
            self._store_segmenter(segmenter)
        return embeddings

    def _init_weights(self: Any, module: nn.Module) -> None:
        if isinstance(module, HRopeRotary):
            module.initialize(self.config)
        elif isinstance(module, SegmenterTables):
            module.initialize()
        else:
            super()._init_weights(module)  # type: ignore[misc]

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        loaded = super().from_pretrained(*args, **kwargs)  # type: ignore[misc]
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.base_model.rotary_emb.check_definition(model.config)
        return loaded

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.base_model.rotary_emb.check_definition(self.config)
        # Models built from one config object share it, and another of them may have been bound since.
        self.config.segmenter_shape = self.base_model.segmenter.shape
        return super().save_pretrained(*args, **kwargs)  # type: ignore[misc]

    def push_to_hub(self: Any, repo_id: str, **kwargs: Any) -> Any:
        """As in transformers. A converted model's card also gets its source's licence and `base_model`."""
        commit = super().push_to_hub(repo_id, **kwargs)  # type: ignore[misc]
        if self.config.source_metadata:
            metadata_update(
                commit.repo_url.repo_id,
                self.config.source_metadata,
                overwrite=True,
                token=kwargs.get("token"),
                revision=commit.pr_revision or kwargs.get("revision"),
            )
        return commit


class HRopeCausalMixin(HRopeGenerationMixin, HRopeMixin):
    _auto_class = "AutoModelForCausalLM"
    backbone_class: type

    def __init__(self: Any, config: Any) -> None:
        # The stock constructor would build a whole second decoder.
        PreTrainedModel.__init__(self, config)
        self.model = self.backbone_class(config)
        self.vocab_size = config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()
        # Trainer looks the class up here. If it is absent, label smoothing leaves the labels unshifted.
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault(f"hrope:{type(self).__name__}", type(self).__name__)

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: Any = None,
        inputs_embeds: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | torch.Tensor = 0,
        paragraph_ids: torch.Tensor | None = None,
        sentence_ids: torch.Tensor | None = None,
        coordinates: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """The stock forward pass. See `HRopeModel.forward` for the last three arguments.

        They are spelled out because Trainer keeps only the columns that this signature names.
        """
        legacy_cache = kwargs.pop("past_key_values", None)
        return super().forward(  # type: ignore[misc]
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=legacy_cache if cache is None else cache,
            inputs_embeds=inputs_embeds,
            labels=labels,
            use_cache=use_cache,
            logits_to_keep=logits_to_keep,
            paragraph_ids=paragraph_ids,
            sentence_ids=sentence_ids,
            coordinates=coordinates,
            **kwargs,
        )


class HRopeClassifierMixin(HRopeMixin):
    _auto_class = "AutoModelForSequenceClassification"
    backbone_class: type

    def __init__(self: Any, config: Any) -> None:
        # The stock constructor goes through AutoModel, which a checkpoint's own code can't count on.
        PreTrainedModel.__init__(self, config)
        self.num_labels = config.num_labels
        self.model = self.backbone_class(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()


class HRopeModel(HRopeBackboneMixin, HRopeMixin, LlamaModel):
    """The hRoPE backbone, on Llama's decoder."""

    config_class = HRopeConfig
    _auto_class = "AutoModel"


class HRopeForCausalLM(HRopeCausalMixin, LlamaForCausalLM):
    """The hRoPE language model, on Llama's decoder."""

    config_class = HRopeConfig
    backbone_class = HRopeModel


class HRopeMistralModel(HRopeBackboneMixin, HRopeMixin, MistralModel):
    config_class = HRopeMistralConfig
    _auto_class = "AutoModel"


class HRopeMistralForCausalLM(HRopeCausalMixin, MistralForCausalLM):
    config_class = HRopeMistralConfig
    backbone_class = HRopeMistralModel


class HRopeQwen2Model(HRopeBackboneMixin, HRopeMixin, Qwen2Model):
    config_class = HRopeQwen2Config
    _auto_class = "AutoModel"


class HRopeQwen2ForCausalLM(HRopeCausalMixin, Qwen2ForCausalLM):
    config_class = HRopeQwen2Config
    backbone_class = HRopeQwen2Model


class HRopeQwen3Model(HRopeBackboneMixin, HRopeMixin, Qwen3Model):
    config_class = HRopeQwen3Config
    _auto_class = "AutoModel"


class HRopeQwen3ForCausalLM(HRopeCausalMixin, Qwen3ForCausalLM):
    config_class = HRopeQwen3Config
    backbone_class = HRopeQwen3Model


class HRopeForSequenceClassification(HRopeClassifierMixin, LlamaForSequenceClassification):
    config_class = HRopeConfig
    backbone_class = HRopeModel


class HRopeMistralForSequenceClassification(HRopeClassifierMixin, MistralForSequenceClassification):
    config_class = HRopeMistralConfig
    backbone_class = HRopeMistralModel


class HRopeQwen2ForSequenceClassification(HRopeClassifierMixin, Qwen2ForSequenceClassification):
    config_class = HRopeQwen2Config
    backbone_class = HRopeQwen2Model


class HRopeQwen3ForSequenceClassification(HRopeClassifierMixin, Qwen3ForSequenceClassification):
    config_class = HRopeQwen3Config
    backbone_class = HRopeQwen3Model


CLASSIFIERS: tuple[Any, ...] = (
    HRopeForSequenceClassification,
    HRopeMistralForSequenceClassification,
    HRopeQwen2ForSequenceClassification,
    HRopeQwen3ForSequenceClassification,
)
# The stock `model_type` that each language model is built on.
FAMILIES: dict[str, Any] = {
    "llama": HRopeForCausalLM,
    "mistral": HRopeMistralForCausalLM,
    "qwen2": HRopeQwen2ForCausalLM,
    "qwen3": HRopeQwen3ForCausalLM,
}
