"""The spectrum of each head's attention over distance, for any model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Unpack

import numpy as np
import torch

from hrope_hf.analysis.probes.attention import Block, Observer, probing
from hrope_hf.analysis.probes.layers import require_finite, require_one_stack
from hrope_hf.analysis.subject.encoder_windows import any_windows, ordinary_tokens
from hrope_hf.analysis.subject.settings import Options
from hrope_hf.analysis.subject.subject import NotApplicable, Subject, open_subject
from hrope_hf.core.options import check_count
from hrope_hf.results.base import Result
from hrope_hf.results.estimates import listed, map_mean
from hrope_hf.results.pairs import Arrays, add_padded

from .results import SpectrumResult
from .waves import band_shares, power_spectrum, spectral_entropy

MAX_DISTANCE = 64
MIN_DISTANCE = 4


def spectrum(
    checkpoint: Any, corpus: Any, *, max_distance: int = MAX_DISTANCE, **options: Unpack[Options]
) -> SpectrumResult:
    """The power spectrum of each head's mean attention, taken as a function of token distance.

    Args:
        checkpoint: A Hub name, a folder or a live model: causal or an encoder, rotary or not.
        corpus: Any source that `load_corpus` takes.
        max_distance: The Hann window's reach on either side of the query. It is cut down to the longest
            distance in the corpus, and the result says what it was.
        **options: The keywords common to all analyses; see docs/analysis.md.
    """
    with open_subject(checkpoint, corpus, needs="encoder", **options) as subject:
        return _measure(subject, max_distance)


def run_spectrum(subject: Subject, *, max_distance: int = MAX_DISTANCE) -> dict[str, Result]:
    return {"spectrum": _measure(subject, max_distance)}


class _Profiles:
    """An observer that sums one window's attention by layer, head and distance, from -reach to reach."""

    def __init__(self, kept: np.ndarray, reach: int) -> None:
        keys = np.arange(len(kept))[:, None] - np.arange(-reach, reach + 1)
        inside = keys.clip(0, len(kept) - 1)
        self.keys = torch.from_numpy(inside)  # [T, distances]
        self.counted = torch.from_numpy((keys == inside) & kept[inside] & kept[:, None])
        self.sums: dict[int, torch.Tensor] = {}

    def __call__(self, block: Block) -> None:
        weights = block.weights[0]
        rows = slice(block.start, block.start + weights.shape[1])
        keys, counted = self.keys[rows].to(weights.device), self.counted[rows].to(weights.device)
        # A causal model's block stops at its last query, and its attention to later keys is zero.
        picked = weights.gather(2, keys.clamp(max=block.stop - 1).expand(len(weights), -1, -1))
        sums = (picked * (counted & (keys < block.stop))).sum(1)
        self.sums[block.layer] = self.sums.get(block.layer, 0) + sums


def _measure(subject: Subject, max_distance: int) -> SpectrumResult:
    check_count("max_distance", max_distance, MIN_DISTANCE)
    require_one_stack(subject.model)
    reach = min(max_distance, subject.context)

    def measure(index: int, totals: Arrays) -> Arrays:
        for window in any_windows(subject, index):
            profiles = _Profiles(ordinary_tokens(subject, window), reach)
            run([profiles], **subject.inputs(window))
            if not profiles.sums:
                raise NotApplicable(
                    f"{type(subject.model).__name__} shows no attention weights to take a spectrum of."
                )
            sums = torch.stack([layer.cpu() for layer in profiles.sums.values()])
            require_finite(sums)
            totals["sums"] = add_padded(totals.get("sums"), sums.double().numpy())
            totals["counts"] = add_padded(totals.get("counts"), profiles.counted.sum(0).numpy())
        return {}

    with probing(subject.model) if subject.is_causal else _probing_encoder(subject.backbone) as run:
        totals = subject.sweep(f"spectrum-{reach}", measure).totals
    # The longest distance up to which every distance occurs.
    found = int(np.cumprod(totals["counts"][reach + 1 :] > 0).sum()) if totals else 0
    if found < MIN_DISTANCE:
        raise ValueError(
            f"No window has tokens {MIN_DISTANCE} apart, which a spectrum needs. "
            "Use longer texts or a longer context."
        )
    distances = slice(reach - found, reach + found + 1)
    power = power_spectrum(totals["sums"][..., distances] / totals["counts"][distances])
    shares = {name: listed(values) for name, values in band_shares(power).items()}
    entropies = listed(spectral_entropy(power))
    return SpectrumResult(
        power=power.astype(np.float32),
        head_band_shares=shares,
        head_entropies=entropies,
        band_shares={name: map_mean(heads) for name, heads in shares.items()},
        entropy=map_mean(entropies),
        max_distance=found,
        documents=len(subject.keys),
    )


@contextmanager
def _probing_encoder(backbone: Any) -> Iterator[Callable[..., None]]:
    """The attention probe is causal, so an encoder runs eager attention, of which one layer is held."""

    def run(observers: list[Observer], /, **inputs: Any) -> None:
        layer = 0

        def reduce(module: Any, args: Any, output: Any) -> Any:
            nonlocal layer
            parts = output if isinstance(output, tuple) else ()
            weights = next((part for part in parts[1:] if torch.is_tensor(part) and part.ndim == 4), None)
            if weights is None or weights.shape[-2:] != 2 * inputs["input_ids"].shape[1:]:
                return None
            for observer in observers:
                observer(Block(layer, 0, weights.float(), None))
            layer += 1
            return tuple(None if part is weights else part for part in parts)

        with ExitStack() as hooks:
            for module in backbone.modules():
                if type(module).__name__.endswith("Attention"):
                    hooks.enter_context(module.register_forward_hook(reduce, prepend=True))
            backbone(**inputs, output_attentions=True)

    backend = backbone.config._attn_implementation
    try:
        backbone.config._attn_implementation = "eager"
        yield run
    finally:
        backbone.config._attn_implementation = backend
