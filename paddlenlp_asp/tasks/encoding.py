"""From a text or a chat to token ids."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, takewhile, zip_longest
from operator import eq

from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from ..errors import ASPError, explaining
from ..texts import Chat

# More than a token has. WordPiece gives up on a word at 100 characters.
_CHARACTERS_PER_TOKEN = 128


def shortened(text: str, tokens: int) -> str:
    """Cut the middle out of a very long text that is about to be truncated.

    A tokenizer reads all of a text before it truncates, which takes many times the text's memory.
    Both ends stay, because it may truncate on either side. A text that becomes windows must stay whole.

    Args:
        text: The text.
        tokens: The number of tokens that it will be truncated to.

    Returns:
        A text that gives the same tokens after that truncation.
    """
    characters = tokens * _CHARACTERS_PER_TOKEN
    if len(text) <= 2 * characters:
        return text
    # Some tokenizers drop blank space, so it does not count. Others keep it, so each run of it is only cut.
    long_blank = re.compile(rf"(?<!\s)(\s{{{characters}}})\s+")
    text = long_blank.sub(r"\1", text)
    start = _beginning(text, characters)
    # The end of the rest is the beginning of the reversed rest.
    reversed_end = _beginning(text.removeprefix(start)[::-1], characters)
    return start + reversed_end[::-1]


def _beginning(text: str, characters: int) -> str:
    """Return the beginning of `text` that has this many characters besides its blank space."""
    return re.findall(rf"\A(?:\s*\S){{0,{characters}}}\s*", text)[0]


def shortened_chat(chat: Chat, tokens: int) -> Chat:
    """Return `chat` with each of its messages `shortened`."""
    # A null content stays null.
    messages = [
        one | {"content": one["content"] and shortened(one["content"], tokens)} for one in chat.messages
    ]
    return replace(chat, messages=messages)


def encode(tokenizer: PretrainedTokenizerBase, text: str) -> list[int]:
    """Return the ids of `text`, without special tokens."""
    # Unlike a call, `encode` takes the same arguments in all of PaddleNLP's classes.
    run = tokenizer
    if type(tokenizer).__module__.startswith("paddlenlp."):
        run = tokenizer.encode
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return run(text.encode(errors="replace").decode(), add_special_tokens=False, verbose=False)["input_ids"]


def end_of_text(tokenizer: PretrainedTokenizerBase) -> list[int]:
    """Return the id that ends a document, or nothing if the tokenizer has none."""
    return [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]


def shared_length(first: list[int], second: list[int]) -> int:
    """Return the number of ids that both lists start with."""
    return sum(takewhile(bool, map(eq, first, second)))


def chat_ids(chat: Chat, tokenizer: PretrainedTokenizerBase, as_prompt: bool = False) -> list[int]:
    """Return the ids of a chat by the model's template. With `as_prompt`, they end where an answer begins."""
    template = tokenizer.chat_template
    if not template:
        if not chat.is_pair:
            raise ASPError(f"{chat.where} is a chat, and the model has no chat template.")
        # Without a template, PaddleNLP's finetuning puts the answer straight after the question.
        question, *answers = chat.texts
        ids = tokenizer.encode(question, verbose=False)["input_ids"]
        for answer in answers:
            ids += encode(tokenizer, answer) + end_of_text(tokenizer)
        return ids
    with explaining(f"{chat.where} does not fit the model's chat template"):
        if not hasattr(template, "render"):
            return _by_paddles_template(chat, tokenizer, as_prompt)
        render = partial(
            template.render, tools=chat.tools, add_generation_prompt=as_prompt, **tokenizer.special_tokens_map
        )
        text = render(messages=[message | {"content": message["content"] or ""} for message in chat.messages])
    # Some templates write a call only if its content is null. Others fail on a null, or print it.
    with suppress(Exception):
        text = min(render(messages=chat.messages), text, key=lambda one: one.count("None"))
    return encode(tokenizer, text)


def _by_paddles_template(chat: Chat, tokenizer: PretrainedTokenizerBase, as_prompt: bool) -> list[int]:
    """Use a `chat_template.json`, which knows only pairs of a question and an answer."""
    texts = [message["content"] for message in chat.messages if message["role"] != "system"]
    encoded = tokenizer.encode_chat_inputs(list(zip_longest(texts[::2], texts[1::2], fillvalue="")), {})
    parts = [encoded.get("system", []), *chain(*encoded["conversations"])]
    if as_prompt:
        parts.pop()
    return list(chain(*parts))
