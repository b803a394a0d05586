"""What a model carries from the folder that it was loaded from to each folder that it is saved in."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..checkpoint.side_files import CHAT_TEMPLATE, EMBEDDER_FILES, TOKENIZER_FILES, matches, side_files_in
from ..errors import naming_write_errors
from ..files import read_json, read_optional_json

_GENERATION = "generation_config.json"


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


def save_carried(model: Any, folder: Path, destination: Path | None = None) -> None:
    """Add the side files to a saved model. A user's own file in the folder's final `destination` is kept."""
    carried = carried_by(model)
    with naming_write_errors(folder):
        for name, content in carried.files.items():
            is_users = destination and (destination / name).exists()
            if not is_users or matches(name, (CHAT_TEMPLATE, *EMBEDDER_FILES)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
        if carried.generation:
            now = model.generation_config.to_dict()
            changed = {name: value for name, value in now.items() if value != carried.as_loaded.get(name)}
            _write_generation(carried.generation | changed, folder)


def save_vocabulary_files(source: Path | None, folder: Path) -> None:
    """Copy those files of an unchanged tokenizer that saving it has not written, for other libraries."""
    for name in side_files_in(source) if source else ():
        if source and matches(name, TOKENIZER_FILES) and not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes((source / name).read_bytes())


def translate_generation(folder: Path) -> None:
    """Put the folder's generation settings into the terms of `transformers`, where PaddleNLP's differ."""
    if not (folder / _GENERATION).is_file():
        return
    settings = read_json(folder / _GENERATION)
    if settings.pop("paddlenlp_version", None) and settings.get("max_length"):
        settings["max_new_tokens"] = settings.pop("max_length")
    if strategy := settings.pop("decode_strategy", None):
        settings["do_sample"] = strategy == "sampling"
    _write_generation(settings, folder)


def _write_generation(settings: dict[str, Any], folder: Path) -> None:
    (folder / _GENERATION).write_text(json.dumps(settings, indent=2) + "\n")
