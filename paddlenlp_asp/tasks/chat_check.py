"""The check that everything in a user's chat has reached its sample, and every answer the loss.

A template may drop a role, a key or a part of a text, and raise no error. So the check knows no template.
It decodes the tokens, and looks in them for each value that the user gave.
"""

import re
from collections.abc import Iterator, Sequence

from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from ..texts import Chat
from .encoding import encode

# These keys only say what a text is, and a template need not write them.
_MARKS = ("role", "weight", "type", "id", "tool_call_id")


def lost_parts(
    chat: Chat, tokenizer: PretrainedTokenizerBase, ids: list[int], learned_ids: Sequence[int] = ()
) -> Iterator[str]:
    """Name each part of `chat` that `ids` lack. With `learned_ids`, the answers must be in those."""

    def plain(tokens: Sequence[int]) -> str:
        """A template may trim a text, escape it as JSON, or begin the reasoning in the prompt."""
        return re.sub(r"\s|\\+[nrt]?|</?think>", "", tokenizer.decode(tokens)).lower()

    def is_in(value: object, text: str) -> bool:
        if isinstance(value, dict):
            value = [value[key] for key in value if key not in _MARKS]
        if isinstance(value, list):
            return all(is_in(part, text) for part in value)
        # A tokenizer may change a text, so both sides go through it.
        return value is None or plain(encode(tokenizer, str(value).strip())) in text

    for message in [*chat.messages, {"role": "system", "tools": chat.tools}]:
        # An unknown role may be meant as an answer.
        is_answer = learned_ids and message.get("weight", message["role"] not in ("system", "user", "tool"))
        text = plain(learned_ids if is_answer else ids)
        for key in message:
            if not is_in({key: message[key]}, text):
                yield (
                    f"with this template, the {'loss' if is_answer else 'sample'} lacks all or part of "
                    f"the {message['role']}'s {key!r}"
                )
