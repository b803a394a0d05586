"""Reading the rows of a table as chats, in the layouts of OpenAI, ShareGPT, Alpaca and PaddleNLP."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..errors import explaining, tell_once
from ..files import Json
from ..texts import Chat
from .records import Table, cell_text

_LAYOUTS = ({"messages"}, {"conversations"}, {"src", "tgt"}, {"instruction", "output"})
_KEYS = {"from": "role", "value": "content"}
_ROLES = {
    "human": "user",
    "developer": "system",
    "observation": "tool",
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model", "function_call"], "assistant"),
}


class _Arguments(Json):
    """A call's arguments. Most templates take an object, but some, such as DeepSeek's, take its JSON text."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __radd__(self, text: str) -> str:
        return f"{text}{self}"


def holds_chats(table: Table) -> bool:
    """Return whether a table has the columns of one of the layouts, and no column `text`."""
    columns = {column.lower() for column in table.columns()}
    return "text" not in columns and any(layout <= columns for layout in _LAYOUTS)


def read_chats(table: Table) -> Iterator[Chat]:
    """Yield a chat for each row, and name the columns that are no part of it."""
    for number, record in table.rows():
        where = table.where(number)
        # Each column that is read is taken out of the row.
        row = _filled(record)
        if isinstance(row.get("context"), dict):
            row = _filled(row.pop("context")) | row
        with explaining(where):
            given = _objects(row, "messages") or _objects(row, "conversations")
            messages = given or _from_turns(row)
            system = row.pop("system", None)
            if system:
                messages.insert(0, {"role": "system", "content": system})
            yield Chat(
                list(map(_message, messages)),
                where,
                _objects(row, "tools") or None,
                is_pair=not given and len(messages) == 2,
            )
        for column in row:
            tell_once(f'The column "{column}" of {table.name} is not read.')


def _from_turns(row: Json) -> list[Json]:
    """Read Alpaca's layout, or PaddleNLP's, whose `src` and `tgt` may list a text for each turn."""
    messages = []
    try:
        if "instruction" in row:
            question = f"{_text_of(row.pop('instruction'))}\n{cell_text(row.pop('input', None))}".strip()
            turns = [*_parsed(row.pop("history", None)), (question, row.pop("output"))]
        else:
            turns = [*zip(_as_list(row.pop("src")), _as_list(row.pop("tgt")), strict=True)]
        for question, answer in turns:
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    except (KeyError, ValueError):
        raise ValueError(
            'a chat needs "messages", "conversations", "instruction" with "output", or "src" with "tgt". '
            'The last two may be lists of as many texts, and "history" lists pairs.'
        ) from None
    return messages


def _message(given: Json) -> Json:
    """Return a message as a template takes it. Its content is one text, or None beside calls of tools."""
    message = {_KEYS.get(key, key): value for key, value in _filled(given).items()}
    role = cell_text(message.get("role")).strip().lower()
    calls = _objects(message, "content" if role == "function_call" else "tool_calls")
    if calls:
        message["tool_calls"] = list(map(_call, calls))
    if not (role and (calls or "content" in message)):
        raise ValueError('each message needs "role" and "content", or "from" and "value".')
    if message.get("weight", 1) not in (0, 1):
        raise ValueError('the "weight" of a message must be the number 0 or 1.')
    return message | {"role": _ROLES.get(role, role), "content": _text_of(message.get("content"))}


def _call(call: Json) -> Json:
    """Return a call in OpenAI's form, but with an object as its arguments."""
    if "function" not in call:
        call = {"type": "function", "function": call}
    function = dict(call["function"])
    function["arguments"] = _Arguments(*_objects(function, "arguments"))
    return call | {"function": function}


def _text_of(content: object) -> str | None:
    """Join a message's content, which is a text or an object that has one, or a list of those."""
    if content is None:
        return None
    text = ""
    for part in _as_list(content):
        if isinstance(part, dict):
            part = part.get("text")
        if not isinstance(part, str):
            raise ValueError("it has a message that is not text.")
        text += part
    return cell_text(text)


def _objects(holder: Json, key: str) -> list[Json]:
    """Take `key` out of `holder`, and return copies of its objects. They, or their list, may be JSON text."""
    with suppress(TypeError, ValueError):
        return [dict(_parsed(one)) for one in _as_list(_parsed(holder.pop(key, None)))]
    raise ValueError(f'"{key}" must hold JSON objects, or their JSON text.')


def _parsed(value: object) -> Any:
    """Return what a JSON text holds, and any other value as it is. A missing value is an empty list."""
    if value and isinstance(value, str):
        value = json.loads(value)
    return value or []


def _filled(record: Json) -> Json:
    """Return a copy with keys in lower case, and without the nulls that Parquet puts for missing keys."""
    return {key.lower(): value for key, value in record.items() if value is not None}


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
