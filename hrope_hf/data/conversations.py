"""A conversation -> its text under a chat template, and the tokens of its answers."""

import json
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

import numpy as np
from datasets import Dataset
from jinja2 import TemplateError
from transformers import BatchEncoding, GenerationConfig, PreTrainedTokenizerBase

from hrope_hf.core.types import Fields, Record

from .documents import CONVERSATION, CorpusWarning
from .readers.conversation_rows import turn_texts

IGNORE = -100  # the label of a token that isn't scored
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_PROBE = "\ue000"  # a private character, which no template writes
_TAG_ADVICE = (
    "Put {% generation %} tags around the answers in the tokenizer's chat_template.jinja, or write each "
    "answer as a row with prompt and completion."
)


def has_conversations(documents: Dataset) -> bool:
    return CONVERSATION in documents.column_names


def chat_turns(document: Fields) -> list[str]:
    """The text of each turn. There are none unless the document needs a chat template."""
    conversation = json.loads(document.get(CONVERSATION) or "{}")
    is_chat = conversation and not isinstance(conversation.get("prompt"), str)
    return turn_texts(conversation) if is_chat else []


def render(document: Fields, tokenizer: PreTrainedTokenizerBase) -> tuple[str, BatchEncoding]:
    """The text that a model reads of any document, and its encoding."""
    if document.get(CONVERSATION) is None:
        return document["text"], tokenizer.encode_structured(document["text"], verbose=False)
    conversation = Conversation(document, tokenizer)
    return conversation.text, conversation.encoding


class Conversation:
    """One document of `load_corpus`, as TRL's SFTTrainer would render and label it."""

    def __init__(self, document: Fields, tokenizer: PreTrainedTokenizerBase) -> None:
        self._id, self._tokenizer = document["id"], tokenizer
        row = json.loads(document[CONVERSATION])
        self._options: Record = {"tools": row.get("tools"), **row.get("chat_template_kwargs", {})}
        self._prompt: str | None = None
        self._is_plain = isinstance(row.get("prompt"), str)
        if self._is_plain:
            end = tokenizer.eos_token or ""
            self._prompt = row["prompt"]
            self.text = row["prompt"] + row["completion"].removesuffix(end) + end
        elif not tokenizer.chat_template:
            raise ValueError(
                f"{self._id} is a conversation, and the tokenizer has no chat template to render it. Use a "
                "chat model or its tokenizer (--tokenizer), or save a chat_template.jinja beside this one."
            )
        else:
            self._messages: list[Record] = row.get("messages") or row["prompt"] + row["completion"]
            self.text = self._render(self._messages)
            if "prompt" in row:
                self._prompt = self._render(row["prompt"], add_generation_prompt=True)
            self._check_roles()
        self.encoding = self._encode(self.text)

    def labels(self, context: int) -> tuple[list[int], bool]:
        """The labels of the first `context` tokens, and whether any of an answer lies beyond them."""
        tokens = np.array(self.encoding["input_ids"])
        if self._prompt is not None:
            # A token may span the join, so the completion starts where the two encodings part.
            shared = _shared(self._encode(self._prompt)["input_ids"], self.encoding["input_ids"])
            scored = np.arange(len(tokens)) >= shared
        elif _GENERATION_TAG.search(self._tokenizer.get_chat_template(tools=self._options["tools"])):
            options = {**self._options, "tokenizer_kwargs": {"verbose": False}}
            marked = self._tokenizer.apply_chat_template(
                self._messages, return_dict=True, return_assistant_tokens_mask=True, **options
            )
            scored = np.array(marked["assistant_masks"], bool)
        else:
            starts, ends = np.array(self.encoding.encodings[0].offsets).T
            scored = np.zeros(len(tokens), bool)
            for start, end in self._answers():
                scored |= (ends > start) & (starts < end)
                if scored[context:].any():
                    break  # each answer takes a rendering of all before it
        if not scored.any():
            raise ValueError(f"{self._id}: the chat template marks none of it as an answer. {_TAG_ADVICE}")
        return np.where(scored, tokens, IGNORE)[:context].tolist(), bool(scored[context:].any())

    def _answers(self) -> Iterator[tuple[int, int]]:
        """The characters of each answer: from the end of its generation prompt to the end of its turn."""
        ignores_prompting = self._render(self._messages, add_generation_prompt=True) == self.text
        for index, message in enumerate(self._messages):
            if message["role"] != "assistant":
                continue
            if before := self._messages[:index]:
                prompt = self._render(before, add_generation_prompt=True)
            else:  # no template takes an empty conversation
                prompt = self._render([{"role": "assistant", "content": _PROBE}]).partition(_PROBE)[0]
            start = _shared(prompt, self.text)
            # A generation prompt may differ from the turn's own opening, but the turns before it may not.
            if before and start < len(prompt) and start < _shared(prompt, self._render(before)):
                raise self._rewritten()
            yield start, self._answer_end(start, self._render([*before, message]), ignores_prompting)

    def _answer_end(self, start: int, so_far: str, ignores_prompting: bool) -> int:
        is_prefix = self.text.startswith(so_far)
        if is_prefix and not ignores_prompting:
            return len(so_far)
        # The last turn is special to some templates. Qwen3's gets thoughts, Phi-3's an end of text, and in
        # some of Llama 3's the next turn's opening always follows.
        closing = _closing_tag(self._tokenizer)
        end = self.text.find(closing, start) if closing else -1
        if end >= 0 and self.text[start:end] in so_far:
            return end + len(closing)
        if not is_prefix:
            raise self._rewritten()
        return len(so_far)

    def _rewritten(self) -> ValueError:
        return ValueError(
            f"{self._id}: the chat template rewrites earlier turns, so its answers can't be found. "
            f"{_TAG_ADVICE}"
        )

    def _check_roles(self) -> None:
        """Many templates leave out a role that they don't know, and say nothing."""
        for role in sorted({message["role"] for message in self._messages} - {"user", "assistant"}):
            changed = [{**one, "content": _PROBE} if one["role"] == role else one for one in self._messages]
            if self._render(changed) == self.text:
                raise ValueError(
                    f"{self._id}: the chat template doesn't know the role {role!r}, and would leave those "
                    "messages out. Give them another role, or remove them."
                )

    def _render(self, messages: Sequence[Fields], **options: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **self._options, **options)
        except (TemplateError, TypeError) as error:
            raise ValueError(
                f"{self._id}: the chat template refuses this conversation ({error}). Mend or remove the row."
            ) from error

    def _encode(self, text: str) -> BatchEncoding:
        # A template writes its own special tokens.
        return self._tokenizer.encode_structured(text, add_special_tokens=self._is_plain, verbose=False)


def _shared(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of their common prefix."""
    return sum(takewhile(bool, map(eq, first, second)))


def _closing_tag(tokenizer: PreTrainedTokenizerBase) -> str:
    """What ends an answer in mid-conversation, such as <|im_end|>, with any line ends after it."""
    turns = [("user", "Hi"), ("assistant", _PROBE), ("user", "Bye")]
    messages = [{"role": role, "content": content} for role, content in turns]
    found = re.search(rf"{_PROBE}(\s*<[^<>]+>\n*)", tokenizer.apply_chat_template(messages, tokenize=False))
    return found[1] if found else ""


def stop_at_turn_ends(config: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """Add the token that closes an answer to those that end generation. A base model's may lack it."""
    stops = [] if config.eos_token_id is None else np.ravel(config.eos_token_id).tolist()
    closing = tokenizer.chat_template and tokenizer.get_added_vocab().get(_closing_tag(tokenizer).strip())
    if isinstance(closing, int) and closing not in stops:
        config.eos_token_id = [*stops, closing]


@dataclass
class AnswerCounts:
    """What a context leaves of the answers, over the windows of `iter_windows`."""

    context: int
    conversations: int = 0
    cut: int = 0
    unscored: int = 0
    scored: int = 0

    def add(self, window: Fields) -> bool:
        """Count a window, and say whether it has a token to score."""
        is_scored = "labels" not in window or any(label != IGNORE for label in window["labels"][1:])
        self.conversations += "labels" in window
        self.cut += window.get("answer_cut", False)
        self.unscored += not is_scored
        self.scored += is_scored
        return is_scored

    def report(self) -> None:
        if self.unscored and not self.scored:
            raise ValueError(f"No answer begins within the context of {self.context} tokens. Raise it.")
        if self.cut:
            warnings.warn(
                f"The context of {self.context} tokens cuts off answers in {self.cut:,} of "
                f"{self.conversations:,} conversations, and leaves {self.unscored:,} with nothing to score. "
                "Raise the context to keep them.",
                CorpusWarning,
                stacklevel=3,
            )
