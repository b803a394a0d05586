"""From a model's name to a folder."""

import os
import re
from pathlib import Path

from ..errors import ASPError
from ..files import user_path
from .weights import WEIGHT_FILES, shard_files

_SMALL_FILES = ["*.json", "*.jinja", "vocab*.txt", "merges.txt", "*.model", "*.tiktoken"]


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
    try:
        return _download(name, weights)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
    # Such as checkpoints/typo: a mistyped path, which no hub need be asked about twice.
    if paddle_hub and ("/" not in name or not path.parent.is_dir()):
        from ..upstream import hub

        if hub.knows(name):
            return None
    raise ASPError(f"{name!r} is not a folder, and no model of that name could be downloaded: {cause}")


def _download(name: str, weights: bool) -> Path:
    import huggingface_hub

    def fetch(patterns: list[str]) -> Path:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))

    folder = fetch(_SMALL_FILES)
    # Repositories hold the same weights in several formats: stop at the first.
    for file in WEIGHT_FILES if weights else ():
        if (folder / file).is_file() or (not file.endswith(".json") and (fetch([file]) / file).is_file()):
            if missing := [shard.name for shard in shard_files(folder / file) if not shard.is_file()]:
                fetch(missing)
            break
    return folder
