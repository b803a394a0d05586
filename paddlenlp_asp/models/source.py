"""From a model's name to a folder."""

import os
import re
from pathlib import Path

from ..errors import ASPError, warn_once
from ..files import user_path


def find_folder(
    name_or_path: str | os.PathLike[str], weights: bool = True, paddle_hub: bool = True
) -> Path | None:
    """A local folder, or a Hugging Face repository downloaded to its cache.

    None for a name that only PaddleNLP's own hub knows, whose files only its loaders can fetch. The hubs'
    clients are imported only for a name, because they take seconds.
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
    # Such as checkpoints/typo: a mistyped path, which no hub need be asked about twice.
    if paddle_hub and ("/" not in name or not path.parent.is_dir()):
        from ..patches import hub

        if hub.knows(name):
            warn_once(f"{cause}. Taking {name!r} from PaddleNLP's hub instead.")
            return None
    raise ASPError(f"{name!r} is not a folder, and no model of that name could be downloaded: {cause}.")
