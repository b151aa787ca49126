"""The one loader behind every analysis: a checkpoint and a corpus become a `Subject`."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hrope_hf.core.checkpoints import open_model, open_tokenizer
from hrope_hf.core.folders import Plan
from hrope_hf.core.live_models import context_limit, evaluating, is_causal
from hrope_hf.core.processes import processes
from hrope_hf.core.public_names import public_name
from hrope_hf.data import choose_rules, corpus_hash, has_splits, iter_windows, load_corpus, load_held_out
from hrope_hf.model.tokenization_hrope import HRopeTokenizer
from hrope_hf.results.pairs import ROWS, Arrays, document_key
from hrope_hf.results.results_file import CorpusRecord

from .settings import DEFAULT_CONTEXT, Settings
from .sweeps import Sweep, run_sweep


class NotApplicable(ValueError):
    """The analysis can't be done on this kind of model. A suite records the reason and goes on."""


@dataclass(frozen=True)
class Window:
    """A row of `data.iter_windows`. The three arrays are int64 [T]."""

    input_ids: np.ndarray
    paragraph_ids: np.ndarray
    sentence_ids: np.ndarray
    first_cut: bool
    last_cut: bool
    starts_mid_sentence: bool
    opens_document: bool
    closes_document: bool


class Subject:
    """A model, its tokenizer and the documents to measure it on. Make one with `open_subject`."""

    def __init__(self, checkpoint: Any, corpus: Any, settings: Settings) -> None:
        self.settings = settings
        # Analyses that share a pass read what else the suite will ask for, and leave it here.
        self.requested: Mapping[str, Mapping[str, Any]] = {}
        self.shared: dict[str, Any] = {}

        self.documents, self.split = select_documents(corpus, settings)
        self.keys = [document_key(corpus_hash([document])) for document in self.documents]
        self.source = public_name(corpus) if isinstance(corpus, str | os.PathLike) else None

        hub = {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}
        self.model = open_model(checkpoint, device=settings.device, dtype=settings.dtype, **hub)
        self.backbone = self.model.base_model
        self.is_hrope = hasattr(self.model, "get_coordinates")
        self.context = self._choose_context()
        self._tokenizer = open_tokenizer(settings.tokenizer, checkpoint, self.model, **hub)

    @cached_property
    def tokenizer(self) -> Any:
        """An `HRopeTokenizer` with the rules in force."""
        own = getattr(self._tokenizer, "rules", None)
        bound = self.model.config.rules if self.is_hrope else None
        stated = self.settings.rules or (own if self.settings.tokenizer is not None else None) or bound
        needs_structure = self.is_hrope and self.model.config.rotary_layout not in ("flat", "none")
        if (
            needs_structure
            and not stated
            and not {"paragraph_starts", "sentence_starts"} & {*self.documents.column_names}
        ):
            raise ValueError(
                "This model is bound to no rules, as when it was trained on your own boundaries. Give a "
                'corpus with paragraph_starts or sentence_starts, or name the rules, such as rules="prose".'
            )
        rules = stated or own or choose_rules(self.documents)
        if rules == own:
            return self._tokenizer
        with warnings.catch_warnings():
            # That warning is about binding a model to a tokenizer such as BERT's, which no analysis does.
            warnings.filterwarnings("ignore", ".*discards")
            return HRopeTokenizer.wrap(self._tokenizer, rules=rules)

    @cached_property
    def is_causal(self) -> bool:
        return is_causal(self.model)

    @property
    def paragraph_source(self) -> str:
        """Where the model's own paragraph labels come from; "text" if it has no paragraph channel."""
        config = self.model.config
        return config.paragraph_source if self.is_hrope and config.has_paragraph_channel else "text"

    def require(self, needs: str) -> None:
        """Raise `NotApplicable` unless the model has what `registry.Analysis.needs` names."""
        name = type(self.model).__name__
        if needs != "encoder" and not self.is_causal:
            raise NotApplicable(
                f"{name} is not a causal language model: its tokens see later ones. "
                "This analysis needs a decoder such as GPT-2 or Llama."
            )
        if needs == "head" and (self.model is self.backbone or self.model.get_output_embeddings() is None):
            raise NotApplicable(
                f"{name} has no language-model head, so it gives no loss. Use the whole model."
            )

    def require_paragraphs(self) -> None:
        """Refuse, before any forward pass, a corpus in which no window holds a paragraph boundary."""
        if not any(
            window.paragraph_ids[-1] for index in range(len(self.keys)) for window in self.windows(index)
        ):
            raise ValueError(
                f"The corpus has too few paragraphs to measure: no window of {self.context} tokens holds two "
                f"under the {self.tokenizer.rules!r} rules. Put a blank line between paragraphs, use "
                'rules="lines" (--rules lines) if each line is one, or raise the context.'
            )

    def windows(self, index: int) -> list[Window]:
        """The windows of `documents[index]`; a seeded sample of them under `max_windows_per_document`."""
        rows = list(iter_windows([self.documents[index]], self.tokenizer, self.context))
        seed = (self.settings.seed, self.keys[index] % 2**64)
        windows = [
            Window(
                input_ids=np.array(rows[number]["input_ids"]),
                paragraph_ids=np.array(rows[number]["paragraph_ids"]),
                sentence_ids=np.array(rows[number]["sentence_ids"]),
                **{name: rows[number][name] for name in ("first_cut", "last_cut", "starts_mid_sentence")},
                opens_document=number == 0,
                closes_document=number == len(rows) - 1,
            )
            for number in _sample(len(rows), self.settings.max_windows_per_document, seed)
        ]
        vocabulary = self.model.config.get_text_config().vocab_size
        if any(window.input_ids.max() >= vocabulary for window in windows):
            raise ValueError(
                f"The tokenizer has {len(self.tokenizer)} tokens and the model only {vocabulary}. "
                "Use the tokenizer that the model was trained with."
            )
        return windows

    def inputs(self, window: Window, paragraph_source: str | None = None) -> dict[str, torch.Tensor]:
        """The keywords of a forward pass: `input_ids` [1, T], and for hRoPE `coordinates` [1, T, 3]."""
        tokens, paragraphs, sentences = (
            torch.as_tensor(ids, device=self.model.device)[None]
            for ids in (window.input_ids, window.paragraph_ids, window.sentence_ids)
        )
        if not self.is_hrope:
            return {"input_ids": tokens}
        coordinates = self.model.get_coordinates(
            tokens, paragraph_ids=paragraphs, sentence_ids=sentences, paragraph_source=paragraph_source
        )
        return {"input_ids": tokens, "coordinates": coordinates}

    def sweep(self, name: str, measure: Callable[[int, Arrays], Arrays]) -> Sweep:
        """Call `measure(index, totals)` for each document, with progress, resuming and several processes.

        `measure` returns that document's arrays, and may add to the pooled `totals` with `pairs.add_padded`.
        `name` is a file name, and must differ wherever an option outside `Settings` changes the arrays.
        """
        settings = self.settings
        return run_sweep(
            name,
            self.keys,
            measure,
            folder=self._folder,
            progress=settings.progress,
            distributed=settings.distributed,
        )

    def corpus_record(self) -> CorpusRecord:
        return CorpusRecord(
            data_hash=corpus_hash(self.documents),
            documents=len(self.documents),
            source=self.source,
            split=self.split,
            rules=self.tokenizer.rules,
        )

    @cached_property
    def _folder(self) -> Path | None:
        if self.settings.resume_dir is None:
            return None
        plain = (
            "max_windows_per_document",
            "seed",
            "baseline",
            "min_displacement",
            "max_displacement",
            "by_head",
        )
        settings = {
            **{name: getattr(self.settings, name) for name in plain},
            "the number of processes": processes(self.settings.distributed)[1],
            "the rows in a block of sums": ROWS,
            "context": self.context,
            "rules": self.tokenizer.rules,
            "dtype": str(self.model.dtype),
        }
        hashes = {
            "the model": model_hash(self.model),
            "the vocabulary": str(document_key(sorted(self.tokenizer.get_vocab().items()))),
            "the corpus": str(document_key(self.keys)),
        }
        Plan(settings, hashes).save(Path(self.settings.resume_dir, "analysis-plan.json"))
        return Path(self.settings.resume_dir)

    def _choose_context(self) -> int:
        context, limit = self.settings.context, context_limit(self.model.config)
        if context is None:
            return min(DEFAULT_CONTEXT, limit or DEFAULT_CONTEXT)
        if limit and context > limit:
            raise ValueError(f"The context of {context} tokens is longer than the model's {limit}. Lower it.")
        return context


@contextmanager
def open_subject(
    checkpoint: Any, corpus: Any, *, needs: str = "backbone", **options: Any
) -> Iterator[Subject]:
    """Load what an analysis needs. Inside, the model is in eval mode without gradients; after, as it was."""
    known = [field.name for field in fields(Settings)]
    if unknown := options.keys() - known:
        raise TypeError(f"Unknown keyword {min(unknown)!r}. Every analysis takes {', '.join(known)}.")
    subject = Subject(checkpoint, corpus, Settings(**options))
    with evaluating(subject.model):
        subject.require(needs)
        yield subject


def select_documents(corpus: Any, settings: Settings) -> tuple[Any, str | None]:
    """The documents to measure and their split: held-out text if there is any, sampled down by the seed."""
    if isinstance(corpus, Iterator):
        corpus = list(corpus)  # it is read twice
    split = settings.split
    if split is None and has_splits(corpus):
        documents, split = load_held_out(corpus), "held-out"
    else:
        documents = load_corpus(corpus, None if split == "all" else split)
    return documents.select(_sample(len(documents), settings.max_documents, settings.seed)), split


def _sample(count: int, limit: int | None, seed: Any) -> list[int]:
    """At most `limit` of range(count), in order. Raising the limit only adds to the sample."""
    if limit is None or limit >= count:
        return list(range(count))
    return sorted(np.random.default_rng(seed).permutation(count)[:limit].tolist())


def model_hash(model: Any) -> str:
    """Of the config and a thin sample of every tensor: any training changes it, and it is quick."""
    config = {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
    digest = hashlib.sha256(repr(sorted(config.items())).encode())
    for tensor in model.state_dict().values():
        if not tensor.is_meta:
            digest.update(tensor.flatten()[:: tensor.numel() // 1000 + 1].cpu().double().numpy().tobytes())
    return digest.hexdigest()[:16]
