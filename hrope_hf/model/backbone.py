"""The change to a stock decoder: work out coordinates, and hand their rotation to every attention layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import Cache
from transformers.utils import ModelOutput, logging

from .binding import SegmenterTables
from .configuration_hrope import HRopeConfig, check_choice
from .coordinates import Chunk, Trace, compute_coordinates
from .inputs import check_coordinates, check_ids, is_padding_mask, make_chunk, token_tensor
from .mixin_base import ModelBase
from .rotary import HRopeRotary
from .trace_cache import append_trace, cached_length, last_trace

logger = logging.get_logger(f"transformers.{__name__}")

Rotation = tuple[torch.Tensor, torch.Tensor]


def _use_rotation(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """A stateless pre-hook on attention, to which the stock decoder passes keywords that it doesn't know."""
    kwargs = dict(kwargs)
    rotation = kwargs.pop("hrope_rotation", None)
    if rotation is not None:
        kwargs["position_embeddings"] = rotation() if callable(rotation) else rotation
    return args, kwargs


def _training_salt() -> int:
    """A fresh seed for the random control, from torch's generator, which Trainer restores on resume."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    # Ranks are seeded alike, and would otherwise draw the same labels.
    return int(torch.randint(2**62, (), device="cpu")) + (torch.distributed.get_rank() if distributed else 0)


class HRopeBackboneMixin(ModelBase):
    def __init__(self, config: HRopeConfig) -> None:
        config.check()
        super().__init__(config)
        self.rotary_emb = HRopeRotary(config)
        self.segmenter = SegmenterTables(config.segmenter_shape)
        self._needs_structure = config.uses_structure
        for layer in self.layers:
            layer.self_attn.register_forward_pre_hook(_use_rotation, with_kwargs=True)

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        use_cache: bool | None = None,
        paragraph_ids: torch.Tensor | None = None,
        sentence_ids: torch.Tensor | None = None,
        coordinates: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> ModelOutput | tuple:
        """The stock decoder's forward pass, with three more arguments.

        Args:
            paragraph_ids, sentence_ids: The text's structure, integers [batch, T]. If both are left out they
                are derived from `input_ids`. The model applies its own control and indexing to them.
            coordinates: [batch, T, 3]. The model is rotated by exactly these. Excludes the ids.
        """
        legacy_cache = kwargs.pop("past_key_values", None)
        cache = legacy_cache if cache is None else cache
        step = kwargs.pop("generation_step", None)
        return_dict = kwargs.pop("return_dict", None)
        tokens = token_tensor(input_ids, inputs_embeds)
        shape = tuple(tokens.shape[:2])

        trace = None
        if coordinates is not None:
            check_coordinates(
                coordinates, shape, has_ids=paragraph_ids is not None or sentence_ids is not None
            )
        else:
            check_ids(paragraph_ids, sentence_ids, shape)
            if step is None:
                step = self._describe_call(attention_mask, paragraph_ids, sentence_ids)
            caching = cache is not None or (self.config.use_cache if use_cache is None else use_cache)
            coordinates, trace = self._locate(shape, input_ids, position_ids, cache, step, caching)
        if position_ids is not None and cache is None and not use_cache:
            attention_mask, use_cache = _keep_documents_apart(position_ids, attention_mask, use_cache)

        outputs = super().forward(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            hrope_rotation=self._rotation(coordinates.to(tokens.device), inputs_embeds),
            return_dict=True,
            **kwargs,
        )
        if outputs.cache is not None:
            append_trace(outputs.cache, self.config.num_hidden_layers, trace, outputs.last_hidden_state)
        return (
            outputs
            if (self.config.return_dict if return_dict is None else return_dict)
            else outputs.to_tuple()
        )

    def _describe_call(
        self,
        attention_mask: torch.Tensor | None,
        paragraph_ids: torch.Tensor | None,
        sentence_ids: torch.Tensor | None,
    ) -> dict[str, torch.Tensor | None]:
        """The padding and the ids of a direct call, in the form that `generate` supplies."""
        if attention_mask is not None and not is_padding_mask(attention_mask):
            config = self.config
            as_given = paragraph_ids is not None and (config.paragraph_source, config.indexing) == (
                "text",
                "running",
            )
            if self._needs_structure and not as_given:
                raise ValueError(
                    "A 4-D attention mask doesn't say which tokens are padding, which the coordinates depend "
                    "on. Pass coordinates=model.get_coordinates(input_ids, <the 2-D mask>) with it."
                )
            attention_mask = None
        return {"padding_mask": attention_mask, "paragraph_ids": paragraph_ids, "sentence_ids": sentence_ids}

    @torch.compiler.disable
    def _locate(
        self,
        shape: tuple[int, ...],
        input_ids: torch.Tensor | None,
        position_ids: torch.Tensor | None,
        cache: Cache | None,
        step: dict[str, torch.Tensor | None],
        caching: bool,
    ) -> tuple[torch.Tensor, Trace | None]:
        """The coordinates of a forward call's tokens, on the host, and their trace for the cache."""
        ids = step.get("paragraph_ids"), step.get("sentence_ids")
        chunk = make_chunk(shape, cached_length(cache), input_ids, step["padding_mask"], position_ids, *ids)
        if not self._needs_structure:
            # The other two rows of M are zero.
            return torch.tensor(chunk.positions)[..., None] * torch.tensor([0, 0, 1], device="cpu"), None
        before = last_trace(cache, self.config.num_hidden_layers)
        if before is not None and len(before.seen) != shape[0]:
            raise ValueError(f"The cache holds {len(before.seen)} rows, but the input has {shape[0]}.")
        return self._compute(chunk, None, before=before, keep_state=caching)

    def _compute(
        self,
        chunk: Chunk,
        paragraph_source: str | None,
        before: Trace | None = None,
        keep_state: bool = False,
    ) -> tuple[torch.Tensor, Trace]:
        if paragraph_source is None:
            paragraph_source = self.config.paragraph_source if self.config.has_paragraph_channel else "text"
        check_choice("paragraph_source", paragraph_source)
        coordinates, trace = compute_coordinates(
            chunk,
            self.config,
            self.segmenter.get(),
            paragraph_source=paragraph_source,
            salt=_training_salt() if self.training and paragraph_source == "random" else None,
            before=before,
            keep_state=keep_state,
        )
        return torch.from_numpy(coordinates), trace

    def _rotation(
        self, coordinates: torch.Tensor, inputs_embeds: torch.Tensor | None
    ) -> Rotation | Callable[[], Rotation]:
        """cos and sin for the attention hook, or a function that makes them."""
        dtype = self.embed_tokens.weight.dtype if inputs_embeds is None else inputs_embeds.dtype
        rotate = partial(self.rotary_emb, torch.empty(0, dtype=dtype), coordinates=coordinates)
        if not self.training or self.rotary_emb.momenta_bias is None:
            return rotate()
        if not self.rotary_emb.momenta_bias.requires_grad and not torch.compiler.is_compiling():
            logger.warning_once(
                "This model's rotary matrix is meant to be learned, but it is frozen. With PEFT, add "
                "modules_to_save=['rotary_emb'] to train it and save it with the adapter."
            )
        # Reentrant checkpointing runs one backward pass per layer, so each needs its own graph to M.
        return rotate if self.gradient_checkpointing else rotate()


@torch.compiler.disable
def _keep_documents_apart(
    position_ids: torch.Tensor, attention_mask: torch.Tensor | None, use_cache: bool | None
) -> tuple[torch.Tensor | None, bool | None]:
    """Drop a packed batch's mask of ones and default cache: either makes transformers ignore packing."""
    restarts = position_ids[:, 1:] == 0
    if not restarts.any():
        return attention_mask, use_cache
    if attention_mask is None or (is_padding_mask(attention_mask) and attention_mask.all()):
        return None, False
    real = attention_mask.bool() if is_padding_mask(attention_mask) else None
    if real is not None and (restarts.to(real.device) & real[:, 1:] & real[:, :-1]).any():
        logger.warning_once(
            "Packed documents attend to each other when the attention mask has padding. Leave the mask out."
        )
    return attention_mask, use_cache
