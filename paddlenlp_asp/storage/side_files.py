"""The files beside a model's weights that belong to it, and so go wherever it goes.

Only known names do. A model's folder often holds other things too, such as data and credentials.
"""

import json
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ..errors import ASPError
from ..files import read_optional_json

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
TOKENIZER_FILES += ["vocab.txt", "vocab.json", "merges.txt", "bpe.codes", "tekken.json", "*.tiktoken"]
TOKENIZER_FILES += ["tokenizer.model", "tokenizer.model.v[0-9]", "spiece.model", "spm.model"]
TOKENIZER_FILES += ["sentencepiece.model", "sentencepiece.bpe.model", "chat_template.json"]
# PaddleNLP's many tokenizer classes each have names of their own for these.
VOCABULARY_FILES = ["tokenizer.json", "tokenizer_config.json", "vocab*", "*.model", "*.tiktoken"]
EMBEDDER_FILES = ["modules.json", "sentence_*_config.json", "config_sentence_transformers.json"]
EMBEDDER_FILES += ["[0-9]_Pooling", "[0-9]_Dense", "[0-9]_Normalize", "[0-9]_LogitScore"]
CHAT_TEMPLATE, GENERATION = "chat_template.jinja", "generation_config.json"
UNUSED_TENSORS = "asp_unused.safetensors"

_LICENCE_OR_CARD = re.compile(
    r"(?!.*KEY)([A-Z0-9]+[-_])*(LICEN[CS]E|COPYING|NOTICE|USE_POLICY)([-_.][A-Z0-9]+)*(\.(md|txt|rst))?"
    r"|(?i:licen[cs]e(\.(md|txt|rst))?|readme([-_.][a-z]{2}){0,2}\.md)"
)
_FRONT_MATTER_AND_TEXT = re.compile(r"(\s*---\s*\n.*?\n---[^\n]*\n)?(.*)", re.DOTALL)
_PRUNED = (
    "> **The weights of this model are pruned** to an N:M pattern, such as 2:4, by paddlenlp_asp. "
    "The rest of this card is that of the dense model, so the scores below are the dense model's.\n\n"
)
_IN_MODULE = ("config.json", "*_config.json", "model.safetensors", "pytorch_model.bin")
# These are not worth naming when they stay behind: the weights, their config, and the state of a run.
_USUAL = ["config.json", "model_config.json", "asp.json", "asp_*", "model*.safetensors*", "model_state*"]
_USUAL += ["pytorch_model*", "checkpoint-*", "overwritten*", "runs", "data_cache", "*_results.json"]
_USUAL += ["training_args.bin", "trainer_state.json", "optimizer*", "master_weights*", "scheduler*"]
_USUAL += [
    "scaler*",
    "rng_state*",
    "saved_signal_*",
    ".git*",
    ".cache",
    ".saving*",
    ".*.lock",
    ".checkpoint*",
]


def matches(name: str, globs: Iterable[str]) -> bool:
    """Return whether the first component of the relative path `name` matches one of `globs`."""
    return any(fnmatch(name.partition("/")[0], glob) for glob in globs)


def is_side_file(name: str) -> bool:
    """Judge a relative path by its name alone."""
    folder, _, file = name.rpartition("/")
    if folder == "additional_chat_templates":
        return file.endswith(".jinja")
    if folder:
        return "/" not in folder and matches(folder, EMBEDDER_FILES) and matches(file, _IN_MODULE)
    globs = [*TOKENIZER_FILES, *EMBEDDER_FILES, CHAT_TEMPLATE, GENERATION]
    return matches(file, globs) or bool(_LICENCE_OR_CARD.fullmatch(file))


def may_be_needed(name: str) -> bool:
    """Return whether to download a file. Only the others can tell whether it is a side file."""
    folder, _, file = name.rpartition("/")
    if folder:
        return is_side_file(name) or (
            folder[0].isdigit() and "Transformer" not in folder and matches(file, _IN_MODULE)
        )
    return is_side_file(name) or matches(file, ["*.py", *VOCABULARY_FILES])


def side_files_in(folder: Path) -> list[str]:
    """Return the relative paths of a model's side files: those with known names, and those that they name."""
    inside = [*folder.iterdir(), *folder.glob("[0-9]_*/*"), *folder.glob("additional_chat_templates/*")]
    names = set(filter(is_side_file, (path.relative_to(folder).as_posix() for path in inside)))
    modules = _modules(folder)
    for module in modules:
        # The Transformer module is the model itself, and a copy of it would be stale.
        if re.fullmatch(r"\w+", path := str(module.get("path"))) and "Transformer" not in str(
            module.get("type")
        ):
            names.update(f"{path}/{file.name}" for glob in _IN_MODULE for file in (folder / path).glob(glob))
    names |= _remote_code(folder, [str(module.get("type")) for module in modules])
    return sorted(name for name in names if (folder / name).is_file())


def write_side_file(folder: Path, name: str, content: bytes, is_pruned: bool) -> None:
    """Write a side file. A model card gets a note at its top if the model is pruned, and else loses it."""
    content = content.replace(_PRUNED.encode(), b"")
    if is_pruned and name.lower().startswith("readme"):
        card = content.decode(json.detect_encoding(content), "replace")
        settings, text = _FRONT_MATTER_AND_TEXT.findall(card)[0]
        # A hub would show the scores under this key as the model's own.
        settings = settings.replace("\nmodel-index:", "\ndense-model-index:")
        content = f"{settings}{_PRUNED}{text}".encode()
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content)


def left_behind(folder: Path, taken: list[str]) -> list[str]:
    """Return the names in `folder` that a user might have expected to go along."""
    opened = {name.partition("/")[0] for name in taken if "/" in name}
    names = [path.name for path in folder.iterdir() if not matches(path.name, _USUAL)]
    names += [f"{top}/{path.name}" for top in opened for path in (folder / top).iterdir()]
    return sorted(set(names) - opened - set(taken))


def _modules(folder: Path) -> list[dict[str, Any]]:
    path = folder / "modules.json"
    try:
        return [dict(module) for module in json.loads(path.read_bytes())] if path.is_file() else []
    except (ValueError, TypeError):
        raise ASPError(f"{path} is not a list of sentence-transformers modules.") from None


def _remote_code(folder: Path, classes: list[str]) -> set[str]:
    """Return the Python files of `classes` and of the configs' `auto_map`, with those that they import."""
    for name in ("config.json", "tokenizer_config.json"):
        config = read_optional_json(folder / name)
        classes = [*classes, *_texts_in([config.get("auto_map"), config.get("custom_pipelines")])]
    found: set[str] = set()
    wanted = [name.rpartition(".")[0] for name in classes]
    while wanted:
        name = f"{(module := wanted.pop())}.py"
        if module.isidentifier() and name not in found and (folder / name).is_file():
            found.add(name)
            code = (folder / name).read_text(errors="replace")
            wanted += re.findall(r"^\s*from\s+\.(?:\s+import\s+)?(\w+)", code, re.M)
    return found


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
