"""The files beside a model's weights that belong to it, and so go wherever it goes.

Only known names do. A model's folder often holds other things too, such as data and credentials.
"""

import json
import re
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from ..errors import ASPError
from ..files import Json, read_optional_json

TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "bpe.codes",
    "tekken.json",
    "*.tiktoken",
    "tokenizer.model",
    "tokenizer.model.v[0-9]",
    "spiece.model",
    "spm.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "chat_template.json",
]
# A folder with one of these has a tokenizer. PaddleNLP's many classes each have names of their own.
VOCABULARY_FILES = ["tokenizer.json", "tokenizer_config.json", "vocab*", "*.model", "*.tiktoken"]
# Those of sentence-transformers.
EMBEDDER_FILES = [
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "[0-9]_Pooling",
    "[0-9]_Dense",
    "[0-9]_Normalize",
    "[0-9]_LogitScore",
]
CHAT_TEMPLATE = "chat_template.jinja"
GENERATION = "generation_config.json"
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
# The files in the folder of a sentence-transformers module.
_IN_MODULE = ("config.json", "*_config.json", "model.safetensors", "pytorch_model.bin")
# These are not worth naming when they stay behind: the weights, their config, and the state of a run.
_NOT_REPORTED = [
    "config.json",
    "model_config.json",
    "asp.json",
    "asp_*",
    "model*.safetensors*",
    "model_state*",
    "pytorch_model*",
    "checkpoint-*",
    "overwritten*",
    "runs",
    "data_cache",
    "*_results.json",
    "training_args.bin",
    "trainer_state.json",
    "optimizer*",
    "master_weights*",
    "scheduler*",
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


def _has_known_name(name: str) -> bool:
    """Return whether a relative path is a side file by its name alone."""
    folder, _, file = name.rpartition("/")
    if folder == "additional_chat_templates":
        return file.endswith(".jinja")
    if folder:
        return "/" not in folder and matches(folder, EMBEDDER_FILES) and matches(file, _IN_MODULE)
    globs = [*TOKENIZER_FILES, *EMBEDDER_FILES, CHAT_TEMPLATE, GENERATION]
    return matches(file, globs) or bool(_LICENCE_OR_CARD.fullmatch(file))


def may_be_needed(name: str) -> bool:
    """Return whether to download a file: it is a side file, or another file may name it as one."""
    if _has_known_name(name):
        return True
    folder, _, file = name.rpartition("/")
    if folder:
        return folder[0].isdigit() and "Transformer" not in folder and matches(file, _IN_MODULE)
    return matches(file, ["*.py", *VOCABULARY_FILES])


def side_files_in(folder: Path) -> list[str]:
    """Return the relative paths of a model's side files: those with known names, and those that they name."""
    paths = [*folder.iterdir(), *folder.glob("[0-9]_*/*"), *folder.glob("additional_chat_templates/*")]
    names = set(filter(_has_known_name, (path.relative_to(folder).as_posix() for path in paths)))
    module_classes = []
    for module in _modules(folder):
        module_class = str(module.get("type"))
        module_folder = str(module.get("path"))
        module_classes.append(module_class)
        # The Transformer module is the model itself, and a copy of it would be stale.
        if re.fullmatch(r"\w+", module_folder) and "Transformer" not in module_class:
            files = folder.glob(f"{module_folder}/*")
            names.update(f"{module_folder}/{file.name}" for file in files if matches(file.name, _IN_MODULE))
    names |= _remote_code(folder, module_classes)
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


def left_behind(folder: Path, side_files: list[str]) -> list[str]:
    """Return the names in `folder`, other than `side_files`, that a user might have expected to go along."""
    subfolders = {name.partition("/")[0] for name in side_files if "/" in name}
    names = {path.name for path in folder.iterdir() if not matches(path.name, _NOT_REPORTED)}
    for subfolder in subfolders:
        names.update(f"{subfolder}/{path.name}" for path in (folder / subfolder).iterdir())
    return sorted(names.difference(subfolders, side_files))


def _modules(folder: Path) -> list[Json]:
    """Return the entries of sentence-transformers' `modules.json`."""
    path = folder / "modules.json"
    if not path.is_file():
        return []
    try:
        return [dict(module) for module in json.loads(path.read_bytes())]
    except (ValueError, TypeError):
        raise ASPError(f"{path} is not a list of sentence-transformers modules.") from None


def _remote_code(folder: Path, module_classes: list[str]) -> set[str]:
    """Return the Python files of `module_classes` and of the classes that a config names, with imports."""
    references: list[object] = [module_classes]
    for name in ("config.json", "tokenizer_config.json"):
        config = read_optional_json(folder / name)
        references += [config.get("auto_map"), config.get("custom_pipelines")]
    # A class is named as "module.Class", at any depth of these settings.
    modules = re.findall(r'"(\w+)\.\w+"', json.dumps(references, ensure_ascii=False))
    files: set[str] = set()
    while modules:
        name = f"{modules.pop()}.py"
        if name not in files and (folder / name).is_file():
            files.add(name)
            code = (folder / name).read_text(errors="replace")
            modules += re.findall(r"^\s*from\s+\.(?:\s+import\s+)?(\w+)", code, re.M)
    return files
