"""Reading the rows of a table as chats."""

from collections.abc import Iterator

from ..errors import ASPError, first_few
from ..files import Json
from ..texts import Chat
from .records import Table, cell_text


def holds_chats(table: Table) -> bool:
    """Return whether a table has `messages`, or `src` and `tgt`, and no column `text`."""
    columns = set(table.columns())
    return "text" not in columns and ("messages" in columns or {"src", "tgt"} <= columns)


def read_chats(table: Table) -> Iterator[Chat]:
    """Yield a chat for each row."""
    for number, record in table.rows():
        where = table.where(number)
        if record.get("messages") is not None:
            yield Chat(_checked_messages(record["messages"], where), where, record.get("tools"))
        elif {"src", "tgt"} <= record.keys():
            messages = _from_turns(record, where)
            yield Chat(messages, where, is_pair=len(messages) == 2)
        else:
            raise ASPError(f'{where} has no "messages", or "src" and "tgt", only: {first_few(record)}.')


def _checked_messages(messages: object, where: str) -> list[Json]:
    """Return the messages, each with one text as its content."""
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise ASPError(f'{where}: "messages" must list objects with "role" and "content".')
    checked = []
    for message in messages:
        # Parquet gives each message the keys of all.
        own = {key: value for key, value in message.items() if value is not None}
        checked.append(own | {"content": _text_of(own.get("content", ""), where)})
    return checked


def _is_message(message: object) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    return message.get("content") is not None or bool(message.get("tool_calls"))


def _text_of(content: object, where: str) -> str:
    """Join a message's content, which is a text or an object that has one, or a list of those."""
    text = ""
    for part in _as_list(content):
        if isinstance(part, dict):
            part = part.get("text")
        if not isinstance(part, str):
            raise ASPError(f"{where} has a message that is not text.")
        text += part
    return cell_text(text)


def _from_turns(record: Json, where: str) -> list[Json]:
    """Read PaddleNLP's form, where `src` and `tgt` are each one text or a list with a text for each turn."""
    questions = _as_list(record["src"])
    answers = _as_list(record["tgt"])
    if not questions or len(questions) != len(answers):
        raise ASPError(f'{where}: "src" and "tgt" must be texts, or lists of as many texts.')
    system = record.get("system")
    if not system and isinstance(record.get("context"), dict):
        system = record["context"].get("system")
    turns = [("system", system)] if system else []
    for question, answer in zip(questions, answers, strict=True):
        turns += [("user", question), ("assistant", answer)]
    return [{"role": role, "content": _text_of(text, where)} for role, text in turns]


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
