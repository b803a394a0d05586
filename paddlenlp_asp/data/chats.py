"""Reading chats, and turning one into token ids by the model's own template."""

from collections.abc import Iterator
from typing import Any

from ..errors import ASPError, first_few
from ..texts import Chat
from .records import Table, cell_text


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
