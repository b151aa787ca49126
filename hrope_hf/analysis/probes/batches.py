"""Put many short passes of the probe into few: windows side by side, and a window's edits end to end."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Generic, TypeVar

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from hrope_hf.core.live_models import input_device

from .attention import AttentionProbe
from .blocks import Observer, Packing

Item = TypeVar("Item")

# The tokens in a batch of windows. A CPU gains nothing from one, and its figures then depend on no neighbour.
BATCH_TOKENS = {"cpu": 0, "accelerator": 2048}
# The tokens in a pass of edits, on a CPU. Logits between two edits are worked out only to be masked.
CPU_EDIT_TOKENS = 256


@dataclass(frozen=True)
class Job(Generic[Item]):
    """One pass that is asked for. With observers it runs alone, so that they see a batch of one."""

    item: Item  # whatever the caller needs to know it by
    inputs: Mapping[str, torch.Tensor]  # [1, tokens, ...]
    observers: Sequence[Observer] = ()
    start: int = 0  # of an edit: the number of unedited tokens before these

    @property
    def length(self) -> int:
        return self.inputs["input_ids"].shape[1]


class Lookahead(Generic[Item]):
    """Gives a document's jobs with their mean attention [T, T]. Later documents' jobs fill its last batch.

    Args:
        jobs: A document's jobs, by its index.
        upcoming: The documents that will be asked for, from a given one on.
    """

    def __init__(
        self,
        probe: AttentionProbe,
        jobs: Callable[[int], Iterable[Job[Item]]],
        upcoming: Callable[[int], Iterable[int]],
    ) -> None:
        self.probe, self.jobs, self.upcoming = probe, jobs, upcoming
        kind = "cpu" if input_device(probe.backbone).type == "cpu" else "accelerator"
        self.room = BATCH_TOKENS[kind] if probe.can_pack else 0
        self._documents: Iterator[int] = iter(())
        self._results: Iterator[tuple[Job[Item], torch.Tensor] | None] = iter(())

    def __call__(self, index: int) -> Iterator[tuple[Job[Item], torch.Tensor]]:
        if next(self._documents, None) != index:
            self._documents, self._results = iter(self.upcoming(index)), self._stream(index)
            next(self._documents)
        return iter(self._results.__next__, None)

    def _stream(self, first: int) -> Iterator[tuple[Job[Item], torch.Tensor] | None]:
        """None ends each document."""
        waiting: list[Job[Item] | None] = []
        for index in self.upcoming(first):
            for job in chain(self.jobs(index), [None]):
                if job and not self._fit([*waiting, job]):
                    yield from self._run(waiting)
                waiting.append(job)
                if not self._fit(waiting) or not any(waiting):
                    yield from self._run(waiting)
        yield from self._run(waiting)

    def _fit(self, waiting: Sequence[Job[Item] | None]) -> bool:
        jobs = [job for job in waiting if job]
        return all(not job.observers and len(jobs) * job.length <= self.room for job in jobs)

    def _run(self, waiting: list[Job[Item] | None]) -> Iterator[tuple[Job[Item], torch.Tensor] | None]:
        """Empty `waiting`. Padding goes on the right, where no token of a causal model sees it."""
        if jobs := [job for job in waiting if job]:
            rows = {name: [job.inputs[name][0] for job in jobs] for name in jobs[0].inputs}
            batch = {name: pad_sequence(parts, batch_first=True) for name, parts in rows.items()}
            maps = iter(self.probe(jobs[0].observers, **batch))
        while waiting:
            job = waiting.pop(0)
            yield (job, next(maps)[: job.length, : job.length]) if job else None


def run_edits(
    probe: AttentionProbe, cache: DynamicCache | None, jobs: Sequence[Job[Item]]
) -> Iterator[tuple[Job[Item], torch.Tensor]]:
    """Each job with its tokens' mean attention, [length, start + length], after the first `start` of `cache`.

    The latest come first, so that the cache only shrinks. Without one, every job must start at 0.
    """
    device, room = input_device(probe.backbone), 0
    if cache is not None and probe.can_pack:
        # An accelerator takes as many as the unedited pass had.
        room = CPU_EDIT_TOKENS if device.type == "cpu" else cache.get_seq_length()
    groups: list[list[Job[Item]]] = []
    for job in sorted(jobs, key=lambda job: -job.start):
        joined = [*groups[-1], job] if groups else []
        if joined and not any(one.observers for one in joined) and sum(one.length for one in joined) <= room:
            groups[-1] = joined
        else:
            groups.append([job])

    for group in groups:
        first, extra = group[0], {}
        inputs = {name: torch.cat([job.inputs[name] for job in group], 1).to(device) for name in first.inputs}
        if cache is not None:
            cache.crop(first.start - cache.get_seq_length())
            extra = {"cache": cache, "use_cache": True}
        packing = _pack(group, device) if len(group) > 1 else None
        if packing:
            inputs["position_ids"] = packing.places[None, first.start :]
        attention, column = probe(first.observers, packing, **inputs, **extra)[0], first.start
        for job, rows in zip(group, attention.split([job.length for job in group]), strict=True):
            yield job, torch.cat([rows[:, : job.start], rows[:, column : column + job.length]], dim=1)
            column += job.length


def _pack(group: Sequence[Job[Item]], device: torch.device) -> Packing:
    """Each job's tokens see one another, and the cached tokens before their start."""
    cached, lengths = group[0].start, [job.length for job in group]
    runs = [np.arange(cached), *(np.arange(job.start, job.start + job.length) for job in group)]
    owners = np.repeat(np.arange(-1, len(group)), [cached, *lengths])
    starts = np.repeat([0, *(job.start for job in group)], [cached, *lengths])
    places, owner, start = torch.as_tensor(np.stack([np.concatenate(runs), owners, starts]), device=device)
    return Packing(places, (owner[cached:, None] == owner) | ((owner < 0) & (places < start[cached:, None])))
