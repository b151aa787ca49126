"""The hRoPE models: stock transformers decoders, rotated by (paragraph, sentence, token) coordinates."""

from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import nn
from transformers import Cache, LlamaForCausalLM, LlamaModel, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import ModelOutput

from .backbone import HRopeBackboneMixin
from .configuration_hrope import CONFIGS, HEADS, STOCK_NAMES, HRopeConfig
from .generation_hrope import HRopeGenerationMixin
from .model_mixin import HRopeMixin

# A checkpoint's copy of this file ignores the package's pins, and older versions give wrong logits
# without an error.
if Version(transformers.__version__).release < (5, 26):
    raise ImportError(
        f"hRoPE needs transformers 5.26 or later, and {transformers.__version__} is installed. "
        "Run `pip install -U transformers`."
    )


def tell_trainer(model_class: type) -> None:
    """List a class as a causal language model. Otherwise label smoothing leaves the labels unshifted."""
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault(f"hrope:{model_class.__name__}", model_class.__name__)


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
        if labels is not None:
            kwargs.setdefault("redraw_control", True)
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

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        use_cache: bool | None = None,
        paragraph_ids: torch.Tensor | None = None,
        sentence_ids: torch.Tensor | None = None,
        coordinates: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> ModelOutput | tuple:
        """The stock forward pass, with the arguments that `HRopeForCausalLM.forward` spells out."""
        legacy_cache = kwargs.pop("past_key_values", None)
        if labels is not None:
            kwargs.setdefault("redraw_control", True)
        return super().forward(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=legacy_cache if cache is None else cache,
            inputs_embeds=inputs_embeds,
            labels=labels,
            use_cache=use_cache,
            paragraph_ids=paragraph_ids,
            sentence_ids=sentence_ids,
            coordinates=coordinates,
            **kwargs,
        )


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
