"""A training pass under a `Tuning`, and its comparison with the plain pass."""

from collections.abc import Callable, Mapping
from functools import wraps

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, pad
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from hrope_hf.data.conversations import IGNORE
from hrope_hf.training.config import Precision

from .choice import Tuning

# The logits that the lean loss holds at a time.
BLOCK_LOGITS = 2**26
# The windows on which a path is checked, which is all that the plain pass has to fit in memory.
CHECKED_ROWS = 2

Batch = Mapping[str, Tensor]
# From a batch to the sum of its tokens' losses.
Nats = Callable[[Batch], Tensor]


def lean_nats(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """The summed next-token loss of the head `weight`, without ever holding all the logits in float32."""
    vocabulary = len(weight)
    # A GPU's fast matrix kernels need aligned rows, and GPT-2's 50,257 aren't.
    weight = pad(weight, (0, 0, 0, -vocabulary % 64))
    hidden, targets = hidden.flatten(0, 1), pad(labels[:, 1:], (0, 1), value=IGNORE).flatten()

    def nats(states: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        logits = linear(states, weight)[:, :vocabulary].float()
        return cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")

    if torch.compiler.is_compiling() and torch.is_autocast_enabled(hidden.device.type):
        return nats(hidden, weight, targets)  # The compiler fuses the cast into the loss.
    rows = max(1, BLOCK_LOGITS // vocabulary)
    sums = [
        checkpoint(nats, states, weight, block, use_reentrant=False, preserve_rng_state=False)
        for states, block in zip(hidden.split(rows), targets.split(rows), strict=True)
    ]
    return torch.stack(sums).sum()


def make_nats(model: PreTrainedModel, tuning: Tuning, length: int) -> Nats:
    """The pass that `tuning` describes, but for its precision. No batch is longer than `length`."""
    stock_forward = model.forward

    def nats(batch: Batch) -> Tensor:
        inputs = {**batch, "use_cache": False, "num_items_in_batch": 1}
        if not tuning.lean_loss:
            return stock_forward(**inputs).loss
        del inputs["labels"]
        return lean_nats(model.base_model(**inputs).last_hidden_state, model.lm_head.weight, batch["labels"])

    if not tuning.compile:
        return nats
    # With torch's own generator, the random control draws the labels that it would draw uncompiled.
    compiled = torch.compile(nats, dynamic=False, options={"fallback_random": True})
    return lambda batch: compiled(_padded(batch, length))


def _padded(batch: Batch, length: int) -> Batch:
    """One shape for every pass, since each new one would be compiled anew."""
    return {
        name: pad(rows, (0, length - rows.shape[1]), value=IGNORE if name == "labels" else 0)
        for name, rows in batch.items()
    }


def install(model: PreTrainedModel, nats: Nats) -> None:
    """Make `nats` the model's training pass. It is inside `forward`, where autocast and DDP reach it."""
    stock_forward = model.forward

    @wraps(stock_forward.__func__)
    def forward(_: PreTrainedModel, **inputs: Tensor) -> ModelOutput | dict[str, Tensor]:
        if model.training:
            tokens = inputs.pop("num_items_in_batch")
            return {"loss": nats(inputs) / tokens}
        if not has_float32(model):
            return stock_forward(**inputs)
        # Half precision's rounding would show in the held-out loss, by as much as variants may differ.
        with torch.autocast(model.device.type, enabled=False):
            return stock_forward(**inputs)

    model.forward = forward.__get__(model)


def has_float32(model: PreTrainedModel) -> bool:
    """Flash attention takes half precision alone."""
    return "flash" not in model.config._attn_implementation


def find_mismatch(
    model: PreTrainedModel, nats: Nats, batch: Batch, precision: Precision, plain_precision: Precision
) -> str | None:
    """How the loss or the gradient of `nats` differs from the plain pass's beyond rounding, if it does."""
    labels = batch["labels"].clone()
    labels[CHECKED_ROWS:] = IGNORE
    few = {name: rows[:CHECKED_ROWS] for name, rows in batch.items()}
    plain_loss, plain = _differentiate(model, make_nats(model, Tuning(), 0), few, plain_precision)
    try:
        # The whole batch, so that training finds it compiled.
        loss, gradients = _differentiate(model, nats, {**batch, "labels": labels}, precision)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"it raised {type(error).__name__}: " + str(error).strip().partition("\n")[0]

    tolerance = 0.002 if precision == "float32" else 0.2
    if not abs(loss - plain_loss) <= tolerance / 10 * max(plain_loss, 1):
        return f"its loss is {loss:.4f}, and the plain pass's {plain_loss:.4f}"
    if lost := plain.keys() - gradients.keys():
        return f"{min(lost)} gets no gradient"
    errors = torch.stack([(gradients[name] - plain[name]).norm() for name in plain])
    off = float(errors.norm() / torch.stack([gradient.norm() for gradient in plain.values()]).norm())
    return None if off <= tolerance else f"its gradient is off by {off:.1%}"


def _differentiate(
    model: PreTrainedModel, nats: Nats, batch: Batch, precision: Precision
) -> tuple[float, dict[str, Tensor]]:
    """A pass's mean loss, and the gradients that aren't zero."""
    torch.manual_seed(0)  # Both passes draw the same labels. Trainer seeds the run itself.
    half = None if precision == "float32" else getattr(torch, precision)
    try:
        with torch.autocast(model.device.type, dtype=half, enabled=half is not None):
            loss = nats(batch) / (batch["labels"][:, 1:] != IGNORE).sum()
        loss.backward()
        found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        return loss.item(), {name: gradient for name, gradient in found.items() if gradient.any()}
    finally:
        model.zero_grad()
