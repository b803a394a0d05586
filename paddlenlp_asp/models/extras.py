"""A model's side files and unused tensors, which go from the folder it was loaded from to each save.

They are kept on the model itself, because a user's own code passes the model from the load to the save.
"""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from paddle import distributed
from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils.log import logger
from safetensors import safe_open
from safetensors.numpy import save_file

from ..errors import ASPError, first_few, naming_write_errors, printable, warn_once
from ..files import read_optional_json, write_json
from ..metadata import model_metadata
from ..patches.saving import around_every_save
from ..storage.model_folder import set_aside
from ..storage.side_files import (
    CHAT_TEMPLATE,
    EMBEDDER_FILES,
    GENERATION,
    TOKENIZER_FILES,
    UNUSED_TENSORS,
    left_behind,
    matches,
    side_files_in,
    write_side_file,
)
from ..storage.weights import Reader, open_weights
from .chat_template import source_of_template
from .families.base import TOKEN_IDS

_UNUSED_FORMAT_VERSION = "1"
# PaddleNLP writes these for a model that has no generation settings.
_PADDLES_DEFAULTS = {
    "_from_model_config": True,
    "max_length": 20,
    "no_repeat_ngram_size": 0,
    "use_cache": False,
}


@dataclass
class Extras:
    """The files are held in memory, because their folder may be a checkpoint that a run deletes."""

    files: dict[str, bytes] = field(default_factory=dict)
    generation: dict[str, Any] = field(default_factory=dict)
    """The settings in `generation_config.json`, many of which PaddleNLP does not know."""
    as_loaded: dict[str, Any] = field(default_factory=dict)
    """The model's own `generation_config` at the start, which tells the changes that a user makes."""
    unused: dict[str, np.ndarray] = field(default_factory=dict)
    """The checkpoint's tensors that the model has no place for, such as a CRF's transitions."""
    left: list[str] = field(default_factory=list)
    """The files of the folder that are not the model's own."""
    source: Path | None = None
    """That folder."""
    is_imported: bool = False
    """Whether that folder is in Hugging Face's format."""


def load_extras(folder: Path | None, model: Any, unused: dict[str, Reader], same_head: bool) -> None:
    """Attach the side files of `folder` to `model`. Those that describe another head stay behind."""
    model.asp_extras = extras = Extras(
        unused={name: np.array(read(), order="C") for name, read in unused.items()}, source=folder
    )
    if unused or (folder and (folder / UNUSED_TENSORS).is_file()):
        _keep_unused_at_every_save()
    # Most encoders come with some of their pretraining heads.
    if named := [name for name in unused if not re.search(r"(^|\.)(cls|pooler)\.", name)]:
        logger.warning(
            f"A {type(model).__name__} does not use {first_few(named)}. They are kept as they are."
        )
    if folder is None:
        return
    names = side_files_in(folder)
    others = (*TOKENIZER_FILES, GENERATION, *(() if same_head else (*EMBEDDER_FILES, "README*")))
    extras.files = {name: (folder / name).read_bytes() for name in names if not matches(name, others)}
    extras.left = left_behind(folder, names)
    if model.can_generate():
        extras.generation = read_optional_json(folder / GENERATION)
        extras.as_loaded = model.generation_config.to_dict()


def extras_of(model: Any) -> Extras:
    return getattr(model, "asp_extras", None) or Extras()


def unused_tensors_in(folder: Path) -> dict[str, Reader]:
    if not (path := folder / UNUSED_TENSORS).is_file():
        return {}
    tensors = open_weights(path).tensors
    with safe_open(path, "np") as file:
        if (file.metadata() or {}).get("asp_format_version") != _UNUSED_FORMAT_VERSION:
            raise ASPError(f"{path} is of a later release. Upgrade paddlenlp-asp.")
    return tensors


def save_unused(model: Any, folder: Path) -> None:
    if unused := extras_of(model).unused:
        with naming_write_errors(folder / UNUSED_TENSORS):
            save_file(unused, folder / UNUSED_TENSORS, {"asp_format_version": _UNUSED_FORMAT_VERSION})


@functools.cache
def _keep_unused_at_every_save() -> None:
    @contextmanager
    def with_unused(model: Any, folder: Path, state: Any) -> Iterator[None]:
        yield
        if distributed.get_rank() == 0 and isinstance(model, PretrainedModel):
            # A file of an earlier save would pass for this model's.
            (folder / UNUSED_TENSORS).unlink(missing_ok=True)
            if not extras_of(model).unused.keys() <= (state or {}).keys():
                save_unused(model, folder)

    around_every_save(with_unused)


def name_files_left(model: Any) -> None:
    if left := extras_of(model).left:
        warn_once(
            printable(
                f"These files stay behind, because they are not the model's own: {first_few(left, 12)}."
            )
        )


def save_extras(model: Any, tokenizer: Any, folder: Path, destination: Path | None = None) -> None:
    """Add the side files to a model that is saved in `folder`, from where it may move to `destination`."""
    extras, template = extras_of(model), source_of_template(tokenizer)
    files = dict(extras.files)
    if template and (CHAT_TEMPLATE in files or "chat_template" not in tokenizer.init_kwargs):
        files[CHAT_TEMPLATE] = template.encode()
    name_files_left(model)
    with naming_write_errors(folder):
        if destination and hasattr(model, "asp_extras"):
            _set_others_aside(files, destination)
        for name, content in files.items():
            earlier = (destination or folder) / name
            if destination and earlier.exists() and earlier.read_bytes() != content:
                continue
            write_side_file(folder, name, content, is_pruned=bool(model_metadata(model)))
        if extras.generation:
            now = model.generation_config.to_dict()
            changed = {name: value for name, value in now.items() if value != extras.as_loaded.get(name)}
            write_json(folder / GENERATION, extras.generation | changed)


def _set_others_aside(files: dict[str, bytes], destination: Path) -> None:
    """Move away the files of another model that would change what this one does."""

    def is_own(path: Path) -> bool:
        inside = filter(Path.is_file, [path, *path.rglob("*")])
        return all(
            files.get(file.relative_to(destination).as_posix()) == file.read_bytes() for file in inside
        )

    found = (path for glob in (CHAT_TEMPLATE, *EMBEDDER_FILES) for path in destination.glob(glob))
    set_aside(destination, [path.name for path in found if not is_own(path)])


def chosen_generation(folder: Path, config: Any) -> dict[str, Any]:
    """Return a folder's generation settings in the terms of `transformers`, without PaddleNLP's defaults."""
    settings = read_optional_json(folder / GENERATION)
    if settings.get("_from_model_config") and "transformers_version" not in settings:
        defaults = _PADDLES_DEFAULTS | {name: getattr(config, name) for name in TOKEN_IDS}
        settings = {name: value for name, value in settings.items() if (name, value) not in defaults.items()}
    if strategy := settings.pop("decode_strategy", None):
        settings["do_sample"] = strategy == "sampling"
    return settings


def translate_generation(folder: Path, config: Any) -> None:
    if settings := chosen_generation(folder, config):
        # With a file of its own, transformers no longer takes the token ids from the config.
        own = read_optional_json(folder / GENERATION)
        write_json(folder / GENERATION, {name: own[name] for name in TOKEN_IDS if name in own} | settings)
    else:
        (folder / GENERATION).unlink(missing_ok=True)
