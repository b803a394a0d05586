"""What a model carries from the folder that it was loaded from to each folder that it is saved in."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..checkpoint.model_folder import set_aside
from ..checkpoint.side_files import CHAT_TEMPLATE, EMBEDDER_FILES, TOKENIZER_FILES, matches, side_files_in
from ..errors import naming_write_errors
from ..files import read_optional_json
from .chat_template import source_of_template
from .families.base import TOKEN_IDS

_GENERATION = "generation_config.json"
# PaddleNLP writes these for a model that has no generation settings.
_PADDLES_DEFAULTS = {
    "_from_model_config": True,
    "max_length": 20,
    "no_repeat_ngram_size": 0,
    "use_cache": False,
}


@dataclass
class Carried:
    """The files are held in memory, because their folder may be a checkpoint that a run deletes."""

    files: dict[str, bytes] = field(default_factory=dict)
    generation: dict[str, Any] = field(default_factory=dict)
    """The settings in `generation_config.json`, many of which PaddleNLP does not know."""
    as_loaded: dict[str, Any] = field(default_factory=dict)
    """The model's own `generation_config` at the start, which tells the changes that a user makes."""


def carry_from(folder: Path, model: Any, same_head: bool = True) -> None:
    """Have `model` carry the side files of `folder`. Those that describe another head stay behind."""
    left = (*TOKENIZER_FILES, _GENERATION, *(() if same_head else (*EMBEDDER_FILES, "README*")))
    carried = Carried(
        {name: (folder / name).read_bytes() for name in side_files_in(folder) if not matches(name, left)}
    )
    if model.can_generate():
        carried.generation = read_optional_json(folder / _GENERATION)
        carried.as_loaded = model.generation_config.to_dict()
    model.asp_carried = carried


def carried_by(model: Any) -> Carried:
    return getattr(model, "asp_carried", None) or Carried()


def save_carried(model: Any, tokenizer: Any, folder: Path, destination: Path | None = None) -> None:
    """Add the side files to a model that is saved in `folder`, from where it may move to `destination`."""
    carried, template = carried_by(model), source_of_template(tokenizer)
    files = dict(carried.files)
    if template and (CHAT_TEMPLATE in files or "chat_template" not in tokenizer.init_kwargs):
        files[CHAT_TEMPLATE] = template.encode()
    with naming_write_errors(folder):
        if destination and hasattr(model, "asp_carried"):
            _set_others_aside(files, destination)
        for name, content in files.items():
            if not (destination and (destination / name).exists()):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
        if carried.generation:
            now = model.generation_config.to_dict()
            changed = {name: value for name, value in now.items() if value != carried.as_loaded.get(name)}
            _write_generation(carried.generation | changed, folder)


def _set_others_aside(files: dict[str, bytes], destination: Path) -> None:
    """Move away the files of another model that would change what this one does."""

    def is_own(path: Path) -> bool:
        inside = filter(Path.is_file, [path, *path.rglob("*")])
        return all(
            files.get(file.relative_to(destination).as_posix()) == file.read_bytes() for file in inside
        )

    found = (path for glob in (CHAT_TEMPLATE, *EMBEDDER_FILES) for path in destination.glob(glob))
    set_aside(destination, [path.name for path in found if not is_own(path)])


def save_vocabulary_files(source: Path | None, folder: Path) -> None:
    """Copy those files of an unchanged tokenizer that saving it has not written, for other libraries."""
    for name in side_files_in(source) if source else ():
        if source and matches(name, TOKENIZER_FILES) and not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes((source / name).read_bytes())


def chosen_generation(folder: Path, config: Any) -> dict[str, Any]:
    """Return a folder's generation settings in the terms of `transformers`, without PaddleNLP's defaults."""
    settings = read_optional_json(folder / _GENERATION)
    if settings.get("_from_model_config") and "transformers_version" not in settings:
        defaults = _PADDLES_DEFAULTS | {name: getattr(config, name) for name in TOKEN_IDS}
        settings = {name: value for name, value in settings.items() if (name, value) not in defaults.items()}
    if strategy := settings.pop("decode_strategy", None):
        settings["do_sample"] = strategy == "sampling"
    return settings


def translate_generation(folder: Path, config: Any) -> None:
    if settings := chosen_generation(folder, config):
        # With a file of its own, transformers no longer takes the token ids from the config.
        own = read_optional_json(folder / _GENERATION)
        _write_generation({name: own[name] for name in TOKEN_IDS if name in own} | settings, folder)
    else:
        (folder / _GENERATION).unlink(missing_ok=True)


def _write_generation(settings: dict[str, Any], folder: Path) -> None:
    (folder / _GENERATION).write_text(json.dumps(settings, indent=2) + "\n")
