"""Rotary pairs as waves, and the power in a signal's frequencies. Arrays only."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import special

from hrope_hf.results.estimates import divide

BANDS = {"low": (0.0, 0.25), "middle": (0.25, 0.75), "high": (0.75, 1.0)}  # as fractions of Nyquist


@dataclass(frozen=True)
class Pairing:
    """Which dimensions of a head turn together: j and j + pairs as in Llama, or else 2j and 2j + 1."""

    pairs: int
    interleaved: bool = False

    def split(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Views of x [..., head_dim]: each pair's two members, [..., pairs], and what never turns."""
        turning, rest = x[..., : 2 * self.pairs], x[..., 2 * self.pairs :]
        if self.interleaved:
            return turning[..., 0::2], turning[..., 1::2], rest
        return turning[..., : self.pairs], turning[..., self.pairs :], rest

    def turn(self, x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        """A copy of x with each pair turned by its entry of `angles` [..., pairs]."""
        turned = x.clone()
        (first, second, _), (new_first, new_second, _) = self.split(x), self.split(turned)
        new_first.copy_(first * angles.cos() - second * angles.sin())
        new_second.copy_(first * angles.sin() + second * angles.cos())
        return turned

    def moduli(self, x: torch.Tensor) -> torch.Tensor:
        """Each pair's length, [..., pairs]. A wave's amplitude A_j is the query's times the key's."""
        return torch.hypot(*self.split(x)[:2])

    def by_pair(self, terms: torch.Tensor) -> torch.Tensor:
        """Sum terms [..., head_dim] into [..., pairs + 1], the last being what never turns.

        For the terms query * key of a rotated query and key, entry j is A_j cos(Δc · M_j + φ_j).
        """
        first, second, rest = self.split(terms)
        return torch.cat([first + second, rest.sum(-1, keepdim=True)], -1)


def harmonic_power(signal: torch.Tensor) -> np.ndarray:
    """The power in harmonics 0...steps/2 of a signal [steps, ...] over one turn, summed over its other axes.

    c + a cos(nx) has c² in harmonic 0 and a²/2 in harmonic n, so the powers add to the mean square.
    """
    steps = len(signal)
    signal = signal.reshape(steps, -1).to(torch.promote_types(signal.dtype, torch.float32))
    mean = signal.mean(0)
    varying = signal - mean
    # The summed power is the transform of the steps' Gram matrix, which is far smaller than the signal's own.
    gram = (varying @ varying.T).cpu().double().numpy()
    waves = np.fft.rfft(np.eye(steps), axis=0) / steps
    power = np.einsum("ns,st,nt->n", waves, gram, waves.conj()).real.clip(min=0)
    power[1 : (steps + 1) // 2] *= 2
    power[0] = mean.square().sum().item()
    return power


def power_spectrum(profiles: np.ndarray) -> np.ndarray:
    """The power [..., L] of profiles [..., 2L + 1] over distances -L...L, under a centred Hann window.

    The frequencies are the centres of L equal bins from zero to Nyquist, so that none is counted by half.
    """
    reach = profiles.shape[-1] // 2
    windowed = profiles * np.hanning(2 * reach + 3)[1:-1]
    return np.abs(np.fft.rfft(windowed, 4 * reach)[..., 1::2]) ** 2


def band_shares(power: np.ndarray) -> dict[str, np.ndarray]:
    """Each band's share of `power` [..., bins]. A bin that straddles an edge is divided between the two."""
    edges = np.linspace(0, 1, power.shape[-1] + 1)
    inside = {name: np.diff(edges.clip(*bounds)) / edges[1] for name, bounds in BANDS.items()}
    return {name: divide(power @ weights, power.sum(-1)) for name, weights in inside.items()}


def spectral_entropy(power: np.ndarray) -> np.ndarray:
    """The entropy of `power` [..., bins] as a distribution, over its greatest possible value."""
    return special.entr(divide(power, power.sum(-1, keepdims=True))).sum(-1) / np.log(power.shape[-1])
