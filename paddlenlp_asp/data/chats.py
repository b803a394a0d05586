"""Reading chats, and turning one into token ids by the model's own template."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from ..errors import ASPError, first_few, summary
from .records import Table, cell_text


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    where: str
    tools: Any = None
    is_pair: bool = False
    """Whether it is one `src` and its `tgt`, which mean something without a template too."""


def holds_chats(table: Table) -> bool:
    columns = set(table.columns())
    return "text" not in columns and ("messages" in columns or {"src", "tgt"} <= columns)


def read_chats(table: Table) -> Iterator[Chat]:
    for number, record in table.rows():
        where = table.where(number)
        if record.get("messages") is not None:
            yield Chat(_checked_messages(record["messages"], where), where, record.get("tools"))
        elif {"src", "tgt"} <= record.keys():
            messages = _from_turns(record, where)
            yield Chat(messages, where, is_pair=len(messages) == 2)
        else:
            raise ASPError(f'{where} has no "messages", or "src" and "tgt", only: {first_few(record)}.')


def _checked_messages(messages: Any, where: str) -> list[dict[str, Any]]:
    def is_message(message: Any) -> bool:
        has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
        return has_role and (message.get("content") is not None or bool(message.get("tool_calls")))

    if not (isinstance(messages, list) and messages and all(map(is_message, messages))):
        raise ASPError(f'{where}: "messages" must list objects with "role" and "content".')
    # Parquet gives each message the keys of all.
    given = [{key: value for key, value in message.items() if value is not None} for message in messages]
    return [message | {"content": _text_of(message.get("content", ""), where)} for message in given]


def _text_of(content: Any, where: str) -> str:
    parts: list[Any] = (
        [part.get("text") if isinstance(part, dict) else part for part in content]
        if isinstance(content, list)
        else [content]
    )
    if not all(isinstance(part, str) for part in parts):
        raise ASPError(f"{where} has a message that is not text.")
    return cell_text("".join(parts))


def _from_turns(record: dict[str, Any], where: str) -> list[dict[str, Any]]:
    """Read PaddleNLP's form, where `src` and `tgt` are each one text or a list with a text for each turn."""
    questions, answers = (
        value if isinstance(value, list) else [value] for value in (record["src"], record["tgt"])
    )
    if not questions or len(questions) != len(answers):
        raise ASPError(f'{where}: "src" and "tgt" must be texts, or lists of as many texts.')
    context = record["context"] if isinstance(record.get("context"), dict) else {}
    system = record.get("system") or context.get("system")
    messages = [{"role": "system", "content": _text_of(system, where)}] if system else []
    for turn in zip(questions, answers, strict=True):
        for role, text in zip(("user", "assistant"), turn, strict=True):
            messages.append({"role": role, "content": _text_of(text, where)})
    return messages


def chat_ids(chat: Chat, tokenizer: Any, as_prompt: bool = False) -> list[int]:
    """With `as_prompt`, the ids end where the model's answer begins."""
    if not (template := tokenizer.chat_template):
        raise ASPError(f"{chat.where} is a chat, and the model has no chat template.")
    try:
        if not hasattr(template, "render"):
            return _by_paddles_template(chat, tokenizer, as_prompt)
        text = template.render(
            messages=chat.messages,
            tools=chat.tools,
            add_generation_prompt=as_prompt,
            **tokenizer.special_tokens_map,
        )
    except Exception as error:  # a template is a program, and may fail in any way
        raise ASPError(f"{chat.where} does not fit the model's chat template: {summary(error)}") from None
    return tokenizer.encode(cell_text(text), add_special_tokens=False, verbose=False)["input_ids"]


def _by_paddles_template(chat: Chat, tokenizer: Any, as_prompt: bool) -> list[int]:
    """Use a `chat_template.json`, which knows only pairs of a question and an answer."""
    texts = [message["content"] for message in chat.messages if message["role"] != "system"]
    if as_prompt:
        turns = [texts[at : at + 2] for at in range(0, len(texts), 2)]
        return tokenizer.apply_chat_template(turns)["input_ids"]
    encoded = tokenizer.encode_chat_inputs(list(zip(texts[::2], [*texts[1::2], ""], strict=False)), {})
    return [
        *encoded.get("system", ()),
        *chain.from_iterable(map(chain.from_iterable, encoded["conversations"])),
    ]
