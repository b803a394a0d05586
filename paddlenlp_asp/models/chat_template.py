"""A tokenizer's chat template: loaded and rendered as in `transformers`, and saved as it is now."""

import json
import os
import re
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Template, TemplateError, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import ASPError, warn_once
from ..files import open_text, read_optional_json
from ..storage.side_files import CHAT_TEMPLATE

# This tag only marks the answers in a chat, and renders what is inside it.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
_BEYOND_PADDLENLP = re.compile(r"\{%[-+]?\s*(generation|break|continue)\b")


def load_chat_template(tokenizer: Any, folder: Path) -> None:
    """The file comes before the setting, and PaddleNLP's own `chat_template.json` before both."""
    tokenizer.init_chat_template = partial(_set_template, tokenizer)
    stored = setting = read_optional_json(folder / "tokenizer_config.json").get("chat_template")
    if (folder / CHAT_TEMPLATE).is_file():
        with open_text(folder / CHAT_TEMPLATE, "utf-8") as file:
            stored = file.read()
    if isinstance(stored, list):
        stored = next((named["template"] for named in stored if named["name"] == "default"), None)
    if stored and not tokenizer.chat_template:
        try:
            _set_template(tokenizer, stored)
        except ASPError as error:
            warn_once(f"{error} That of {folder} is kept, but cannot be used.")
            # Whoever uses it gets the cause, and not a chat without its template.
            tokenizer.chat_template = _sandbox().from_string(
                "{{ raise_exception(cause) }}", {"cause": str(error)}
            )
    if setting:
        tokenizer.init_kwargs["chat_template"] = setting


def _set_template(tokenizer: Any, template: Any) -> None:
    """Stand in for `init_chat_template`, after which PaddleNLP would save the old template or none."""
    tokenizer.init_kwargs.pop("chat_template", None)
    if not isinstance(template, str) or os.path.isfile(template):
        type(tokenizer).init_chat_template(tokenizer, template)
        return
    tokenizer.chat_template = _compiled(template)
    # PaddleNLP's own loader would fail on the others, so they are saved only as a file that it ignores.
    if not _BEYOND_PADDLENLP.search(template):
        tokenizer.init_kwargs["chat_template"] = template


def source_of_template(tokenizer: Any) -> str | None:
    return getattr(getattr(tokenizer, "chat_template", None), "asp_source", None)


def _sandbox() -> ImmutableSandboxedEnvironment:
    """PaddleNLP's own environment lacks some tags, escapes JSON, and keeps the last line break."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    sandbox.globals |= {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
    return sandbox


def _compiled(source: str) -> Template:
    plain = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
    try:
        template: Any = _sandbox().from_string(plain)
    except TemplateSyntaxError as error:
        raise ASPError(f"The chat template does not compile: {error.message}") from None
    template.asp_source = source
    return template


def _raise(message: str) -> None:
    raise TemplateError(message)
