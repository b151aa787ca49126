"""Run a model, and keep each token's state after every layer."""

from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel

from hrope_hf.analysis.errors import NotApplicable
from hrope_hf.core.options import check_switch

from .layers import Output, find_branches, find_layers, first_tensor, require_one_stack

BEFORE_NORM, AFTER_NORM = "before the final norm", "after the final norm"
NO_NORM = "the model's output, which no final norm precedes"
UNKNOWN_NORM = "the model's output"


@dataclass(frozen=True)
class Paths:
    """One window's paths. Each tensor is [T, width]."""

    states: list[torch.Tensor]  # the first layer's input, then each layer's output
    branches: list[list[torch.Tensor]]  # what attention, then the feed-forward network, adds in each layer


class Tracer:
    """Reads paths from a backbone. Its hooks last for one call.

    Args:
        final_norm: Take the last state after the model's final norm, and not before.
        branches: Also keep the two branches' outputs, where the model's layers are known to have them.
    """

    def __init__(self, backbone: PreTrainedModel, *, final_norm: bool, branches: bool = False) -> None:
        check_switch("final_norm", final_norm)
        require_one_stack(backbone)
        count = backbone.config.get_text_config().num_hidden_layers
        if count < 2:
            raise NotApplicable(
                f"This model has {count} layer, and a turning angle lies between the steps of two. "
                "Use a model with two layers or more."
            )
        self.backbone, self.final_norm = backbone, final_norm
        self.layers = find_layers(backbone)
        found = [find_branches(layer) for layer in self.layers] if branches else []
        self.branches: list[tuple[nn.Module, ...]] = (
            list(zip(*found, strict=True)) if all(None not in pair for pair in found) else []
        )
        self.last_state = UNKNOWN_NORM
        # A trial pass tells these even to a resumed sweep that has nothing left to measure.
        tokens = torch.tensor([[3, 4]], device=backbone.device)
        rotation = {"coordinates": tokens.new_zeros(1, 2, 3)} if hasattr(backbone, "get_coordinates") else {}
        self.width = self(input_ids=tokens, **rotation).states[0].shape[-1]

    def __call__(self, **inputs: object) -> Paths:
        """`inputs` are a forward pass's keywords, for a batch of one."""
        outputs: dict[nn.Module, torch.Tensor] = {}

        def keep(module: nn.Module, args: object, output: Output) -> None:
            # A copy, since Falcon goes on to add to its branches' outputs in place.
            rows = first_tensor(output).flatten(0, -2).clone()
            # A model that chunks its feed-forward network calls it once for each run of tokens.
            outputs[module] = torch.cat([outputs[module], rows]) if module in outputs else rows

        with ExitStack() as hooks:
            for module in (*self.layers[-1:], *(module for branch in self.branches for module in branch)):
                hooks.enter_context(module.register_forward_hook(keep))
            result = self.backbone(
                **{"use_cache": False, **inputs}, output_hidden_states=True, return_dict=True
            )
        states = [state[0] for state in result.hidden_states[:-1]]
        states.append(result.last_hidden_state[0])
        if self.layers:
            # transformers returns the last state with the final norm applied, and the others without.
            unnormed = outputs[self.layers[-1]]
            if torch.equal(unnormed, states[-1].to(unnormed.device)):
                self.last_state = NO_NORM
            elif self.final_norm:
                self.last_state = AFTER_NORM
            else:
                self.last_state, states[-1] = BEFORE_NORM, unnormed
        if len({state.shape for state in states}) > 1:
            raise NotApplicable(
                f"The states of {type(self.backbone).__name__} differ in shape from layer to layer, so they "
                "form no path. If only its output is projected, leave final_norm off."
            )
        device = states[0].device
        return Paths(
            [state.to(device) for state in states],
            [[outputs[module].to(device) for module in branch] for branch in self.branches],
        )
