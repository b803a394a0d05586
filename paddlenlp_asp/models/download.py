"""Downloading a model from Hugging Face, and telling its failures apart."""

from contextlib import suppress
from functools import partialmethod
from glob import escape
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, snapshot_download
from requests import RequestException
from tqdm import tqdm

from ..errors import ASPError, warn_once
from ..storage.side_files import UNUSED_TENSORS, may_be_needed
from ..storage.weights import WEIGHT_FILES, shard_files

_ALWAYS_FETCHED = [
    "config.json",
    "model_config.json",
    "asp.json",
    "lora_config.json",
    UNUSED_TENSORS,
    *(file for file in WEIGHT_FILES if file.endswith(".json")),
]


class _NoBar(tqdm):
    """A progress bar that shows nothing.

    The hub's client shows one even if all files are cached, and one command loads a model many times.
    """

    __init__ = partialmethod(tqdm.__init__, disable=True)


class Unavailable(Exception):
    """Hugging Face has no such model or cannot be reached: the only grounds for asking another hub."""


def download(name: str, weights: bool) -> Path:
    """Return the model's folder in Hugging Face's cache, with its side files and perhaps its weights."""
    try:
        return _fetch(name, weights)
    except errors.HFValidationError:
        raise Unavailable("Hugging Face allows no such name") from None
    except (RequestException, errors.OfflineModeIsEnabled) as error:
        cause, remedy = _explain(name, error)
    except (OSError, RuntimeError) as error:  # the second from the client's native downloaders
        raise ASPError(f"Cannot download {name!r} to {constants.HF_HUB_CACHE}: {error}") from None
    with suppress(errors.LocalEntryNotFoundError):
        cached = Path(snapshot_download(name, local_files_only=True))
        # The weights come last, so a copy that has them is complete.
        if _has_weights(cached) or not (weights or remedy):
            if not constants.HF_HUB_OFFLINE:
                warn_once(f"{cause}. Using the cached copy of {name!r}.")
            return cached
        remedy = remedy or "The cache has only a part of it."
    if remedy:
        raise ASPError(f"Cannot download {name!r}: {cause}. {remedy}")
    raise Unavailable(cause)


def _fetch(name: str, weights: bool) -> Path:
    """Download the small files, and then the weights if they are wanted and not in the cache."""
    # Unlike snapshot_download, which falls back to any part of a cached copy, this raises the hub's answer.
    info = HfApi().model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    files = [file.rfilename for file in info.siblings or ()]
    small = [escape(file) for file in files if file in _ALWAYS_FETCHED or may_be_needed(file)]
    folder = Path(snapshot_download(name, allow_patterns=small, tqdm_class=_NoBar))
    # Repositories hold the same weights in several formats: take the first.
    formats = [file for file in WEIGHT_FILES if file in files]
    if weights and formats and not _has_weights(folder):
        shards = [escape(shard.name) for shard in shard_files(folder / formats[0])]
        snapshot_download(name, revision=folder.name, allow_patterns=shards)
    return folder


def _has_weights(folder: Path) -> bool:
    """Return whether the folder has all shards of its weights."""
    for file in WEIGHT_FILES:
        if (folder / file).is_file():
            return all(shard.is_file() for shard in shard_files(folder / file))
    return False


def _explain(name: str, failure: BaseException) -> tuple[str, str | None]:
    """Return the cause of a failure and its remedy. Without a remedy, another hub may have the model."""
    if isinstance(failure, errors.LocalEntryNotFoundError) and failure.__cause__:
        # For a file, the client wraps the hub's answer in an error about its cache.
        failure = failure.__cause__
    if isinstance(failure, errors.OfflineModeIsEnabled):
        return "Hugging Face was not asked, because HF_HUB_OFFLINE is set", None
    response = getattr(failure, "response", None)
    if response is None:
        return f"Hugging Face cannot be reached at {constants.ENDPOINT} ({type(failure).__name__})", None
    status = response.status_code
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if isinstance(failure, errors.GatedRepoError):
        return "It is a gated model", f"Accept its licence at https://huggingface.co/{name}, then {log_in}."
    # Without a token, 401 is also the hub's answer for a model that does not exist.
    if status in (401, 403) and "authorization" in response.request.headers:
        return f"Hugging Face rejected your token (HTTP {status})", f"With one that may read it, {log_in}."
    if status == 429 or status >= 500:
        return f"Hugging Face is limiting requests or failing (HTTP {status})", "Try again later."
    return f"Hugging Face has no such model, or it is private (HTTP {status})", None
