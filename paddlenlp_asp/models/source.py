"""From a model's name to a folder."""

import os
import re
from pathlib import Path

from ..checkpoint.weights import check_not_a_pointer, shard_files, weights_file
from ..errors import ASPError, warn_once
from ..files import user_path

Name = str | os.PathLike[str]
"""A model's folder, or its name on a hub."""
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def check_model_name(name: str, config: bool = True, weights: bool = True) -> None:
    """Raise for a path that holds no model, without importing Paddle. A hub's name is left for later."""
    path = user_path(name)
    if _HUB_NAME.fullmatch(name) and not (path.exists() or _is_mistyped_path(name)):
        return
    find_folder(name, weights=False)
    if path.is_dir() and weights:
        for shard in shard_files(weights_file(path)):
            check_not_a_pointer(shard)
    if path.is_dir() and config:
        check_has_config(name, path)


def check_has_config(name: Name, folder: Path) -> None:
    if not any((folder / file).is_file() for file in ("config.json", "model_config.json")):
        raise ASPError(f"{name} has no config.json.")


def find_folder(name_or_path: Name, weights: bool = True, paddle_hub: bool = True) -> Path | None:
    """Return a local folder, or a Hugging Face repository after downloading it to the cache.

    A name that only PaddleNLP's hub knows gives None, because only its loaders can fetch those files. The
    hubs' clients are imported only for a name, because importing them takes seconds.
    """
    name = os.fspath(name_or_path)
    path = user_path(name)
    if name and path.is_dir():
        return path
    if path.is_file():
        raise ASPError(f"{name} is a file. Give the folder that holds config.json and the weights.")
    if not isinstance(name_or_path, str) or not _HUB_NAME.fullmatch(name):
        raise ASPError(f"No such folder: {name!r}")
    from .download import Unavailable, download

    try:
        return download(name, weights)
    except Unavailable as error:
        cause = str(error)
    if paddle_hub and not _is_mistyped_path(name):
        from ..patches import hub

        if hub.knows(name):
            warn_once(f"{cause}. Taking {name!r} from PaddleNLP's hub instead.")
            return None
    raise ASPError(f"{name!r} is not a folder, and no model of that name could be downloaded: {cause}.")


def _is_mistyped_path(name: str) -> bool:
    """A name such as checkpoints/typo is not worth asking a second hub about."""
    return "/" in name and user_path(name).parent.is_dir()
