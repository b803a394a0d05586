"""A model's side files and unused tensors, which go from the folder it was loaded from to each save.

They are kept on the model itself, because a user's own code passes the model from the load to the save.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from paddle import distributed, nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddlenlp.generation import GenerationConfig
from paddlenlp.transformers import PretrainedConfig, PretrainedModel
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase
from paddlenlp.utils.log import logger

from ..errors import first_few, naming_write_errors, printable, warn_once
from ..files import Json, read_json, read_optional_json, write_json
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
from ..storage.weights import Reader, save_own_tensors
from .chat_template import source_of_template
from .families.base import TOKEN_IDS

# PaddleNLP writes these for a model that has no generation settings.
_PADDLES_DEFAULTS = {
    "_from_model_config": True,
    "max_length": 20,
    "no_repeat_ngram_size": 0,
    "use_cache": False,
}


@dataclass
class Extras:
    """What came with a model, besides its config, its weights and its tokenizer."""

    files: dict[str, bytes] = field(default_factory=dict)
    """The side files. They are held in memory, because a run may delete the checkpoint that had them."""
    generation: Json = field(default_factory=dict)
    """The settings in `generation_config.json`, many of which PaddleNLP does not know."""
    generation_at_load: Json = field(default_factory=dict)
    """The model's own `generation_config` at the start, which tells the changes that a user makes."""
    unused: dict[str, np.ndarray] = field(default_factory=dict)
    """The checkpoint's tensors that the model has no place for, such as a CRF's transitions."""
    left_behind: list[str] = field(default_factory=list)
    """The files of the folder that are not the model's own."""
    source: Path | None = None
    """That folder."""
    is_imported: bool = False
    """Whether that folder is in Hugging Face's format."""


def load_extras(
    model: PretrainedModel, folder: Path | None, unused: dict[str, Reader], same_head: bool
) -> None:
    """Attach the `unused` tensors and the side files of `folder` to `model`, and set how it generates.

    Without `same_head`, the files that describe the saved head stay behind.
    """
    extras = Extras(
        unused={name: np.array(read(), order="C") for name, read in unused.items()}, source=folder
    )
    model.asp_extras = extras
    if unused or (folder and (folder / UNUSED_TENSORS).is_file()):
        around_every_save(_saving_unused)
    # Most encoders come with some of their pretraining heads.
    unexpected = [name for name in unused if not re.search(r"(^|\.)(cls|pooler)\.", name)]
    if unexpected:
        logger.warning(
            f"A {type(model).__name__} does not use {first_few(unexpected)}. They are kept as they are."
        )
    if folder is None:
        return
    names = side_files_in(folder)
    skipped = [*TOKENIZER_FILES, GENERATION]
    if not same_head:
        skipped += [*EMBEDDER_FILES, "README*"]
    extras.files = {name: (folder / name).read_bytes() for name in names if not matches(name, skipped)}
    extras.left_behind = left_behind(folder, names)
    if isinstance(model, PipelineLayer):
        # A pipeline cannot generate, but the model that it saves can.
        model.generation_config = GenerationConfig.from_model_config(model.config)
    if model.generation_config:
        extras.generation = read_optional_json(folder / GENERATION)
        model.generation_config.update(**extras.generation)
        extras.generation_at_load = model.generation_config.to_dict()


def extras_of(model: nn.Layer) -> Extras:
    """Return what came with the model, which is nothing if this package did not load it."""
    return getattr(model, "asp_extras", Extras())


def save_unused(model: nn.Layer, folder: Path) -> None:
    """Write the tensors that the model has no place for to a file of their own, if there are any."""
    unused = extras_of(model).unused
    if unused:
        save_own_tensors(unused, folder / UNUSED_TENSORS)


@contextmanager
def _saving_unused(model: nn.Layer, folder: Path, state: Mapping[str, object] | None) -> Iterator[None]:
    """Save the unused tensors after the model, unless the saved `state` has them already."""
    yield
    if distributed.get_rank() == 0 and isinstance(model, PretrainedModel):
        # A file of an earlier save would pass for this model's.
        (folder / UNUSED_TENSORS).unlink(missing_ok=True)
        if not set(extras_of(model).unused).issubset(state or ()):
            save_unused(model, folder)


def name_files_left(model: nn.Layer) -> None:
    """Warn, once, of the files in the model's folder that no save carries along."""
    names = first_few(extras_of(model).left_behind, 12)
    if names:
        warn_once(printable(f"These files stay behind, because they are not the model's own: {names}."))


def save_extras(
    model: nn.Layer, tokenizer: PretrainedTokenizerBase | None, folder: Path, destination: Path | None = None
) -> None:
    """Add the side files to a model that is saved in `folder`.

    `destination` is the folder that the model then moves into. A side file that it has already is not
    replaced, unless it is another model's and would change what this one does.
    """
    extras = extras_of(model)
    files = dict(extras.files)
    template = source_of_template(tokenizer)
    is_in_settings = "chat_template" in getattr(tokenizer, "init_kwargs", {})
    if template and (CHAT_TEMPLATE in files or not is_in_settings):
        files[CHAT_TEMPLATE] = template.encode()
    name_files_left(model)
    with naming_write_errors(folder):
        if destination and hasattr(model, "asp_extras"):
            _set_others_aside(files, destination)
        for name, content in files.items():
            if destination and (destination / name).exists() and (destination / name).read_bytes() != content:
                continue
            write_side_file(folder, name, content, is_pruned=bool(model_metadata(model)))
        if extras.generation:
            now = model.generation_config.to_dict()
            changed = {
                name: value for name, value in now.items() if value != extras.generation_at_load.get(name)
            }
            write_json(folder / GENERATION, extras.generation | changed)


def _set_others_aside(files: dict[str, bytes], destination: Path) -> None:
    """Move away a chat template and sentence-transformers files, unless they are the same as in `files`."""

    def is_foreign(path: Path) -> bool:
        if path.is_dir():
            return any(map(is_foreign, path.iterdir()))
        return path.is_file() and files.get(path.relative_to(destination).as_posix()) != path.read_bytes()

    found = [path for path in destination.glob("*") if matches(path.name, [CHAT_TEMPLATE, *EMBEDDER_FILES])]
    set_aside(destination, [path.name for path in found if is_foreign(path)])


def chosen_generation(folder: Path, config: PretrainedConfig) -> Json:
    """Return a folder's generation settings in the terms of `transformers`, without PaddleNLP's defaults."""
    settings = read_optional_json(folder / GENERATION)
    if "_from_model_config" in settings and "transformers_version" not in settings:
        defaults = _PADDLES_DEFAULTS | {name: getattr(config, name) for name in TOKEN_IDS}
        settings = {name: value for name, value in settings.items() if (name, value) not in defaults.items()}
    strategy = settings.pop("decode_strategy", None)
    if strategy:
        settings["do_sample"] = strategy == "sampling"
    return settings


def translate_generation(folder: Path, config: PretrainedConfig) -> None:
    """Rewrite a folder's generation settings for `transformers`, or delete them if all are defaults."""
    path = folder / GENERATION
    settings = chosen_generation(folder, config)
    if settings:
        # With a file of its own, transformers no longer takes the token ids from the config.
        token_ids = {name: value for name, value in read_json(path).items() if name in TOKEN_IDS}
        write_json(path, token_ids | settings)
    else:
        path.unlink(missing_ok=True)
