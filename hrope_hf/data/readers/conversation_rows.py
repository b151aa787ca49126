"""Rows that are conversations, in the forms that TRL reads."""

import json
from collections.abc import Mapping
from contextlib import suppress

from hrope_hf.core.types import Fields, Record
from hrope_hf.data.documents import CONVERSATION

from .text_columns import column_key

ROLES = ("system", "developer", "user", "assistant", "tool")
TURN_COLUMNS = ("messages", "conversations")
CONVERSATION_COLUMNS = (*TURN_COLUMNS, "prompt", "completion")
_TEXT_COLUMNS = ("text", "content", "body")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_EXAMPLE = '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]'


def has_turns(cells: Fields) -> bool:
    """Whether a row, by `column_key`, has a conversation's columns."""
    has_pair = all(isinstance(cells.get(key), str | list | tuple) for key in ("prompt", "completion"))
    return has_pair or any(_is_messages(_decoded(cells.get(key))) for key in TURN_COLUMNS)


def is_conversation(cells: Fields, text_column: str | None) -> bool:
    """A row's text comes first: that of the column named, or of one with a usual name."""
    if text_column is not None:
        return column_key(text_column) in TURN_COLUMNS and _is_messages(cells.get(column_key(text_column)))
    if cells.get(CONVERSATION):  # a row of `load_corpus`, read again
        return True
    return not any(cells.get(key) for key in _TEXT_COLUMNS) and has_turns(cells)


def parse_conversation(cells: Fields, text_column: str | None, place: str) -> Record:
    """The row's `messages`, or its `prompt` and `completion`, with whatever else it has for the template."""
    if text_column is None and cells.get(CONVERSATION):
        return json.loads(cells[CONVERSATION])
    column = next((key for key in TURN_COLUMNS if cells.get(key)), None)
    prompt, completion = cells.get("prompt"), cells.get("completion")
    conversation: Record
    if text_column is not None or (column is not None and None in (prompt, completion)):
        column = column_key(text_column or column)
        conversation = {"messages": _messages(_decoded(cells.get(column)), column, place)}
    elif isinstance(prompt, str) and isinstance(completion, str):
        return {"prompt": prompt, "completion": completion}
    elif isinstance(prompt, list | tuple) and isinstance(completion, list | tuple) and prompt:
        conversation = {key: _messages(cells[key], key, place) for key in ("prompt", "completion")}
    else:
        raise ValueError(
            f"{place}: prompt and completion must both be strings or both be lists of messages, not "
            f"{prompt!r:.60} and {completion!r:.60}. Mend or remove the row."
        )
    for key, kind in (("tools", list), ("chat_template_kwargs", dict)):
        if value := _decoded(cells.get(key)):
            if not isinstance(value, kind):
                raise ValueError(f"{place}: {key} must be a {kind.__name__}, not {value!r:.60}.")
            conversation[key] = value
    return conversation


def has_answer(conversation: Fields) -> bool:
    if "messages" in conversation:
        return any(message["role"] == "assistant" for message in conversation["messages"])
    return conversation["completion"] != []


def turn_texts(conversation: Fields) -> list[str]:
    """What each turn says, with no template. A plain prompt and its completion are one text."""
    turns = conversation.get("messages") or conversation["prompt"] + conversation["completion"]
    if isinstance(turns, str):
        return [turns]
    return [
        turn.get("content", "") + (to_json(turn["tool_calls"]) if turn.get("tool_calls") else "")
        for turn in turns
    ]


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _decoded(value: object) -> object:
    """A CSV cell holds a list or an object as JSON, and so do some datasets."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _is_messages(value: object) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(item, Mapping) and ("role" in item or _SHAREGPT_KEYS.keys() <= item.keys())
        for item in value
    )


def _messages(value: object, column: str, place: str) -> list[Record]:
    if not isinstance(value, list | tuple) or not all(isinstance(item, Mapping) for item in value):
        raise ValueError(f"{place}: {column} must be a list such as {_EXAMPLE}, not {value!r:.60}.")
    messages = []
    for number, item in enumerate(value, 1):
        # Arrow gives each message every key that any has, in an order of its own.
        given = {_SHAREGPT_KEYS.get(key, key): cell for key, cell in item.items() if cell is not None}
        message = dict(sorted(given.items()))
        if message.get("role") not in ROLES:
            raise ValueError(
                f"{place}: message {number} has the unknown role {message.get('role')!r:.40}. Rename it to "
                f"one of {', '.join(ROLES)}. The assistant's turns are the answers."
            )
        if not isinstance(message.get("content", "" if message.get("tool_calls") else None), str):
            raise ValueError(
                f"{place}: the content of message {number} is {message.get('content')!r:.60}. Give it as one "
                "string."
            )
        messages.append(message)
    return messages
