"""Downloading a model from Hugging Face, and telling its failures apart.

`snapshot_download` alone is not enough. It hides why the hub rejected a request, and it returns a cached
folder however much of the model is missing there.
"""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download
from requests import RequestException, Response

from ..checkpoint.side_files import UNUSED_TENSORS, may_be_needed
from ..checkpoint.weights import WEIGHT_FILES, shard_files
from ..errors import ASPError, warn_once

_CONFIGS = ("config.json", "model_config.json", "asp.json", "lora_config.json", UNUSED_TENSORS)
_WAITS = (5, 15, 40)  # seconds, where the hub names none
_LONGEST_WAIT = 60

# PaddleNLP's logger, without importing Paddle.
_logger = logging.getLogger("PaddleNLP")


class Unavailable(Exception):
    """Hugging Face has no such model or cannot be reached: the only grounds for asking another hub."""


def download(name: str, weights: bool) -> Path:
    """Return the model's folder in Hugging Face's cache, with its side files and perhaps its weights."""
    waits = iter(_WAITS)
    while True:
        try:
            return _fetch(name, weights)
        except errors.HFValidationError:
            raise Unavailable("Hugging Face allows no such name") from None
        except (RequestException, errors.OfflineModeIsEnabled) as error:
            # For a file, the client wraps the hub's answer in an error about its cache.
            failure = (isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__) or error
        except (OSError, RuntimeError) as error:  # the second from the client's native downloaders
            raise ASPError(f"Cannot download {name!r} to {constants.HF_HUB_CACHE}: {error}") from None

        response = getattr(failure, "response", None)
        cause = _cause(failure, response)
        cached = _cached(name)
        # The weights come last, so a copy that has them is complete.
        if cached and _has_weights(cached):
            if not constants.HF_HUB_OFFLINE:
                warn_once(f"{cause}. Using the cached copy of {name!r}.")
            return cached
        if response is not None and _is_busy(response):
            _wait(name, cause, response, next(waits, None))
            continue
        _check_access(name, failure, response)
        if cached is None:
            raise Unavailable(cause)
        if weights:
            raise ASPError(f"Cannot finish downloading {name!r}: {cause}.")
        return cached


def _fetch(name: str, weights: bool) -> Path:
    info = HfApi().model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    files = [file.rfilename for file in info.siblings or ()]
    if not files:
        raise Unavailable("Its repository on Hugging Face is empty")
    indexes = [file for file in WEIGHT_FILES if file.endswith(".json")]
    small = [file for file in (*_CONFIGS, *indexes) if file in files] + list(filter(may_be_needed, files))
    first_file = (small or files)[0]
    # The first goes by the branch, which the cache notes. By commit, a cached file costs no request.
    folder = Path(hf_hub_download(name, first_file)).parents[first_file.count("/")]
    with ThreadPoolExecutor(8) as pool:
        fetch = partial(hf_hub_download, name, revision=folder.name)
        list(pool.map(fetch, small))
        # Repositories hold the same weights in several formats: take the first.
        if weights and (first := next((file for file in WEIGHT_FILES if file in files), None)):
            shards = [shard.name for shard in shard_files(folder / first) if shard.name in files]
            list(pool.map(fetch, shards))
    return folder


def _cached(name: str) -> Path | None:
    try:
        return Path(snapshot_download(name, local_files_only=True))
    except errors.LocalEntryNotFoundError:
        return None


def _has_weights(folder: Path) -> bool:
    first = next((folder / file for file in WEIGHT_FILES if (folder / file).is_file()), None)
    return first is not None and all(shard.is_file() for shard in shard_files(first))


def _is_busy(response: Response) -> bool:
    return response.status_code == 429 or response.status_code >= 500


def _rejects_token(response: Response) -> bool:
    # Without a token, 401 is also the hub's answer for a model that does not exist.
    return response.status_code in (401, 403) and "authorization" in response.request.headers


def _cause(failure: BaseException, response: Response | None) -> str:
    if isinstance(failure, errors.OfflineModeIsEnabled):
        return "Hugging Face was not asked, because HF_HUB_OFFLINE is set"
    if response is None:
        return f"Hugging Face cannot be reached at {constants.ENDPOINT} ({type(failure).__name__})"
    if isinstance(failure, errors.GatedRepoError):
        what = "gates this model"
    elif _rejects_token(response):
        what = "rejected your token"
    elif isinstance(failure, errors.EntryNotFoundError):
        what = "lacks a file that it lists"
    elif response.status_code in (401, 404):
        what = "has no such model, or it is private"
    else:
        what = "is limiting requests" if response.status_code == 429 else "answered with an error"
    return f"Hugging Face {what} (HTTP {response.status_code})"


def _wait(name: str, cause: str, response: Response, usual: int | None) -> None:
    """Sleep before another try, or raise if `usual` is None because there have been enough."""
    if usual is None:
        anonymous = response.status_code == 429 and "authorization" not in response.request.headers
        hint = ", or set HF_TOKEN for a higher limit" if anonymous else ""
        raise ASPError(f"Cannot download {name!r}: {cause}. Try again later{hint}.")
    asked = response.headers.get("Retry-After", "")
    seconds = min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else usual
    _logger.warning(f"{cause}. Trying {name!r} again in {seconds} s.")
    time.sleep(seconds)


def _check_access(name: str, failure: BaseException, response: Response | None) -> None:
    if isinstance(failure, errors.GatedRepoError):
        raise ASPError(
            f"{name!r} is a gated model. Accept its licence at https://huggingface.co/{name}, "
            "then log in with `hf auth login` or set HF_TOKEN."
        )
    if response is not None and _rejects_token(response):
        raise ASPError(
            f"Cannot download {name!r}: {_cause(failure, response)}. "
            "Set HF_TOKEN to one that may read this model, or unset it and run `hf auth login`."
        )
