"""What a tokenizer was when it was loaded, so that a save holds nothing of the run that used it.

Each call of a fast tokenizer leaves its truncation and padding in the backend, which is what gets saved.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ..runtime.patching import replaced
from ..storage.side_files import TOKENIZER_FILES, matches, side_files_in

Limits = tuple[dict[str, Any] | None, dict[str, Any] | None]
"""A backend's truncation and its padding."""


class BorrowedToken(str):
    """The padding token of a tokenizer that has none of its own. It pads batches, and is never saved."""


@dataclass(frozen=True)
class _Source:
    files: dict[str, bytes]
    size: int
    limits: Limits


def remember_source(tokenizer: Any, folder: Path) -> None:
    files = {
        name: (folder / name).read_bytes() for name in side_files_in(folder) if matches(name, TOKENIZER_FILES)
    }
    tokenizer.asp_source = _Source(files, len(tokenizer), _limits_in(files.get("tokenizer.json")))
    tokenizer.save_pretrained = partial(_save_as_loaded, tokenizer)


def own_limits(tokenizer: Any) -> Limits:
    return tokenizer.asp_source.limits if hasattr(tokenizer, "asp_source") else (None, None)


def own_settings(tokenizer: Any) -> dict[str, Any]:
    """Return the tokenizer's settings, without the paths that it was loaded from."""
    paths = [name for name in tokenizer.init_kwargs if name.endswith(("_file", "name_or_path"))]
    return {name: value for name, value in tokenizer.init_kwargs.items() if name not in paths}


def set_limits(backend: Tokenizer, limits: Limits) -> None:
    truncation, padding = limits
    backend.no_truncation()
    backend.no_padding()
    if truncation:
        backend.enable_truncation(**truncation)
    if padding:
        backend.enable_padding(**padding)


def write_source_files(tokenizer: Any, folder: Path) -> None:
    """Write the files that the tokenizer came from, for other libraries, unless it has more tokens now."""
    source = getattr(tokenizer, "asp_source", None)
    for name, content in source.files.items() if source and source.size == len(tokenizer) else ():
        (folder / name).write_bytes(content)


@contextmanager
def without_borrowed_token(tokenizer: Any) -> Iterator[None]:
    token = tokenizer.special_tokens_map_extended.get("pad_token")
    if not isinstance(token, BorrowedToken):
        yield
        return
    tokenizer.pad_token = None
    try:
        yield
    finally:
        tokenizer.pad_token = token


def _save_as_loaded(tokenizer: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    Path(save_directory).mkdir(parents=True, exist_ok=True)
    write_source_files(tokenizer, Path(save_directory))
    if tokenizer.is_fast:
        set_limits(tokenizer.backend_tokenizer, own_limits(tokenizer))
    # PaddleNLP copies the vocabulary from these paths, and does not write them down.
    resources = {
        name: path for name, path in tokenizer.init_kwargs.items() if name in tokenizer.resource_files_names
    }
    with (
        without_borrowed_token(tokenizer),
        replaced(tokenizer, "init_kwargs", own_settings(tokenizer) | resources),
    ):
        return type(tokenizer).save_pretrained(tokenizer, save_directory, *args, **kwargs)


def _limits_in(file: bytes | None) -> Limits:
    """Let the library read the two settings, from a copy that has no vocabulary to build."""
    settings = json.loads(file or "{}")
    empty = {"model": {"type": "WordLevel", "vocab": {}, "unk_token": ""}}
    backend = Tokenizer.from_str(
        json.dumps(empty | {name: settings.get(name) for name in ("truncation", "padding")})
    )
    return backend.truncation, backend.padding
