"""From a model's name to a folder."""

import os
import re
from difflib import get_close_matches
from pathlib import Path

from ..errors import ASPError, nearest, warn_once
from ..files import user_path
from ..storage.digest import digest_of_files
from ..storage.weights import check_not_a_pointer, shard_files, weights_file

Name = str | os.PathLike[str]
"""A model's folder, or its name on a hub."""
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
# Checkpoints store a digest of these files, so the list cannot change.
_VOCABULARY = ("tokenizer.json", "vocab.*", "merges.txt", "added_tokens.json", "*.model")


def check_model_name(name: Name) -> None:
    """Raise for a path that holds no model, without importing Paddle. A hub's name is left for later."""
    folder = _local_folder(name)
    if folder:
        for shard in shard_files(weights_file(folder)):
            check_not_a_pointer(shard)
        check_has_config(name, folder)


def check_has_config(name: Name, folder: Path) -> None:
    """Raise unless the folder of the model `name` has a config."""
    if not any((folder / file).is_file() for file in ("config.json", "model_config.json")):
        raise ASPError(f"{name} has no config.json.")


def find_folder(name_or_path: Name, weights: bool = True, paddle_hub: bool = True) -> Path | None:
    """Return a local folder, or a Hugging Face repository after downloading it to the cache.

    A name that only PaddleNLP's hub knows gives None, because only its loaders can fetch those files. The
    hubs' clients are imported only for a name, because importing them takes seconds.
    """
    folder = _local_folder(name_or_path)
    if folder:
        return folder
    name = os.fspath(name_or_path)
    from .download import Unavailable, download

    try:
        return download(name, weights)
    except Unavailable as error:
        cause = str(error)
    if paddle_hub:
        from ..patches import hub

        if hub.knows(name):
            warn_once(f"{cause}. Taking {name!r} from PaddleNLP's hub instead.")
            return None
    raise ASPError(f"{name!r} is not a folder, and no model of that name could be downloaded: {cause}.")


def digest_of_model(name: Name | None) -> str | None:
    """Return a value that changes when a model's weights or its vocabulary do."""
    if not name:
        return None
    folder = find_folder(name)
    if folder is None:
        return str(name)
    vocabulary = sorted(path for glob in _VOCABULARY for path in folder.glob(glob))
    return digest_of_files([*shard_files(weights_file(folder)), *vocabulary])


def _local_folder(name: Name) -> Path | None:
    """Return the folder, or None for what may be a hub's name. A mistyped path is not sent to any hub."""
    if not isinstance(name, (str, os.PathLike)):
        raise ASPError(f"A model is given as its folder or its hub name, not as a {type(name).__name__}.")
    path = user_path(name)
    if name and os.path.isdir(path):
        return path
    if os.path.isfile(path):
        raise ASPError(f"{name} is a file. Give the folder that holds config.json and the weights.")
    neighbours = [config.parent.name for config in path.parent.glob("*/config.json")]
    message = f"No such folder: {os.fspath(name)!r}."
    if isinstance(name, str) and _HUB_NAME.fullmatch(name):
        same_length = [model for model in neighbours if abs(len(model) - len(path.name)) < 2]
        is_typo = get_close_matches(path.name, same_length, cutoff=0.8)
        is_in_local_folder = "/" in name and path.parent.is_dir()
        if not is_typo and not is_in_local_folder:
            return None
        message += " It looks like a local path, so no hub was asked."
    raise ASPError(message + nearest(path.name, neighbours))
