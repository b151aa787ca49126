"""The hRoPE models: stock transformers decoders, rotated by (paragraph, sentence, token) coordinates."""

import warnings
from typing import Any, Self

import torch
import transformers
from huggingface_hub import CommitInfo, metadata_update
from packaging.version import Version
from torch import nn
from transformers import Cache, LlamaForCausalLM, LlamaModel, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import ModelOutput

from .backbone import HRopeBackboneMixin
from .binding import SegmenterTables
from .configuration_hrope import CONFIGS, HEADS, STOCK_NAMES, HRopeConfig, ParagraphSource
from .generation_hrope import HRopeGenerationMixin
from .inputs import check_ids, is_padding_mask, make_chunk, token_tensor
from .mixin_base import ModelBase
from .rotary import HRopeRotary
from .segmenter import Segmenter
from .source_license import card_fields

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


def tell_trainer(model_class: type) -> None:
    """List a class as a causal language model. Otherwise label smoothing leaves the labels unshifted."""
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault(f"hrope:{model_class.__name__}", model_class.__name__)


class HRopeMixin(ModelBase):
    """What the backbone and every head share."""

    _keep_in_fp32_modules_strict = ("momenta", "momenta_bias", "attention_scaling")
    # Coordinates are worked out on the host, between two graphs.
    _can_compile_fullgraph = False

    def bind_tokenizer(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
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

    def _store_segmenter(self, segmenter: Segmenter | None) -> None:
        tables = self.base_model.segmenter
        tables.set(segmenter, self.config.vocab_size, self.device)
        self.config.segmenter_shape = tables.shape

    def get_coordinates(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        paragraph_ids: torch.Tensor | None = None,
        sentence_ids: torch.Tensor | None = None,
        paragraph_source: ParagraphSource | None = None,
        **unused: object,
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

    def get_momenta(self) -> torch.Tensor:
        """A copy of M: float32 [3, head_dim / 2], in radians per (paragraph, sentence, token)."""
        return self.base_model.rotary_emb.matrix().detach().clone()

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        embeddings = super().resize_token_embeddings(*args, **kwargs)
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

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, HRopeRotary):
            module.initialize(self.config)
        elif isinstance(module, SegmenterTables):
            module.initialize()
        else:
            super()._init_weights(module)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Self:
        loaded = super().from_pretrained(*args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.base_model.rotary_emb.check_definition(model.config)
        return loaded

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        self.base_model.rotary_emb.check_definition(self.config)
        # Models built from one config object share it, and another of them may have been bound since.
        self.config.segmenter_shape = self.base_model.segmenter.shape
        super().save_pretrained(*args, **kwargs)

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> CommitInfo:
        """As in transformers. A converted model's card also gets its source's licence and `base_model`."""
        commit = super().push_to_hub(repo_id, **kwargs)
        if self.config.source_metadata:
            metadata_update(
                commit.repo_url.repo_id,
                card_fields(self.config.source_metadata),
                overwrite=True,
                token=kwargs.get("token"),
                revision=commit.pr_revision or kwargs.get("revision"),
            )
        return commit


class HRopeCausalMixin(HRopeGenerationMixin, HRopeMixin):
    backbone_class: type

    def __init__(self, config: HRopeConfig) -> None:
        # The stock constructor would build a whole second decoder.
        PreTrainedModel.__init__(self, config)
        self.model = self.backbone_class(config)
        self.vocab_size = config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @classmethod
    def register_for_auto_class(cls, *args: Any, **kwargs: Any) -> None:
        # transformers calls this on loading a checkpoint's own code, which the package never registers.
        super().register_for_auto_class(*args, **kwargs)
        tell_trainer(cls)

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | torch.Tensor = 0,
        paragraph_ids: torch.Tensor | None = None,
        sentence_ids: torch.Tensor | None = None,
        coordinates: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> ModelOutput | tuple:
        """The stock forward pass. See `HRopeModel.forward` for the last three arguments.

        They are spelled out because Trainer keeps only the columns that this signature names.
        """
        legacy_cache = kwargs.pop("past_key_values", None)
        return super().forward(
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
    backbone_class: type

    def __init__(self, config: HRopeConfig) -> None:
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
    _auto_class = "AutoModelForCausalLM"


MIXINS = {
    "AutoModel": (HRopeBackboneMixin, HRopeMixin),
    "AutoModelForCausalLM": (HRopeCausalMixin,),
    "AutoModelForSequenceClassification": (HRopeClassifierMixin,),
}


def _model_classes(family: str) -> dict[str, type[PreTrainedModel]]:
    """A family's backbone and heads, by Auto class. Those not written out above are made like them."""
    classes: dict[str, type[PreTrainedModel]] = {}
    for auto_class, head in HEADS.items():
        name = CONFIGS[family].__name__.removesuffix("Config") + head
        # In the module's namespace, where a checkpoint's `auto_map` looks.
        if name not in globals():
            members = {"__module__": __name__, "config_class": CONFIGS[family], "_auto_class": auto_class}
            if classes:
                members["backbone_class"] = classes["AutoModel"]
            stock = getattr(transformers, STOCK_NAMES[family] + head)
            globals()[name] = type(name, (*MIXINS[auto_class], stock), members)
        classes[auto_class] = globals()[name]
    return classes


MODELS = {family: _model_classes(family) for family in CONFIGS}
# The language model for each stock `model_type`.
FAMILIES = {family: classes["AutoModelForCausalLM"] for family, classes in MODELS.items()}
