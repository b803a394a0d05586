"""A tokenizer's chat template: loaded and rendered as in `transformers`, and saved as it is now."""

import json
import os
import re
from datetime import datetime
from functools import partial
from pathlib import Path

from jinja2 import TemplateError, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from ..errors import ASPError, explaining, warn_once
from ..files import Json, open_text, read_optional_json
from ..storage.side_files import CHAT_TEMPLATE

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(end)?)generation(?=\s*[-+]?%\})")
# PaddleNLP's own loader fails on these tags.
_UNSUPPORTED_TAGS = re.compile(r"\{%[-+]?\s*(generation|break|continue)\b")


def _raise(message: str) -> None:
    raise TemplateError(message)


# That of transformers. PaddleNLP's own lacks some tags, escapes JSON, and keeps the last line break.
_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
_SANDBOX.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
_SANDBOX.globals.update(raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form))


def load_chat_template(tokenizer: PretrainedTokenizerBase, folder: Path) -> None:
    """Give the tokenizer the chat template of `folder`.

    PaddleNLP's own `chat_template.json` comes first, then `chat_template.jinja`, and then the setting in
    `tokenizer_config.json`.
    """
    tokenizer.init_chat_template = partial(_set_template, tokenizer)
    setting = read_optional_json(folder / "tokenizer_config.json").get("chat_template")
    template = setting
    if (folder / CHAT_TEMPLATE).is_file():
        with open_text(folder / CHAT_TEMPLATE, "utf-8") as file:
            template = file.read()
    elif isinstance(setting, list):
        template = {entry["name"]: entry["template"] for entry in setting}.get("default")
    if template and not tokenizer.chat_template:
        try:
            _set_template(tokenizer, template)
        except ASPError as error:
            warn_once(f"{error} That of {folder} is kept, but cannot be used.")
            # Whoever uses it gets the cause, and not a chat without its template.
            failing = "{{ raise_exception(cause) }}"
            tokenizer.chat_template = _SANDBOX.from_string(failing, {"cause": str(error)})
    if setting:
        tokenizer.init_kwargs["chat_template"] = setting


def source_of_template(tokenizer: PretrainedTokenizerBase | None) -> str | None:
    """Return the Jinja text of the tokenizer's template, if this package has compiled it."""
    template = getattr(tokenizer, "chat_template", None)
    return getattr(template, "asp_source", None)


def _set_template(tokenizer: PretrainedTokenizerBase, template: str | Json) -> None:
    """Stand in for `init_chat_template`, after which PaddleNLP would save the old template or none."""
    tokenizer.init_kwargs.pop("chat_template", None)
    if not isinstance(template, str) or os.path.isfile(template):
        type(tokenizer).init_chat_template(tokenizer, template)
        return
    # The generation tag only marks the answers in a chat, and renders what is inside it, as `with` does.
    plain = _GENERATION_TAG.sub(r"\1with", template)
    with explaining("The chat template does not compile", TemplateSyntaxError):
        tokenizer.chat_template = _SANDBOX.from_string(plain)
    tokenizer.chat_template.asp_source = template
    # A template with those tags is saved only as chat_template.jinja, which PaddleNLP ignores.
    if not _UNSUPPORTED_TAGS.search(template):
        tokenizer.init_kwargs["chat_template"] = template
