"""From a model's name to a folder."""

import os
import re
from pathlib import Path

from ..errors import ASPError, warn_once
from ..files import user_path

Name = str | os.PathLike[str]
"""A model's folder, or its name on a hub."""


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
    if not isinstance(name_or_path, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise ASPError(f"No such folder: {name!r}")
    from .download import Unavailable, download

    try:
        return download(name, weights)
    except Unavailable as error:
        cause = str(error)
    # A name such as checkpoints/typo is a mistyped path, and not worth asking a second hub about.
    if paddle_hub and ("/" not in name or not path.parent.is_dir()):
        from ..patches import hub

        if hub.knows(name):
            warn_once(f"{cause}. Taking {name!r} from PaddleNLP's hub instead.")
            return None
    raise ASPError(f"{name!r} is not a folder, and no model of that name could be downloaded: {cause}.")
