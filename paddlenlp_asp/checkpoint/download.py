"""Downloading a model from Hugging Face, and telling its failures apart.

`snapshot_download` will not do: it hides why the hub refused, and returns a cached folder however much of
the model that lacks.
"""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from uuid import uuid4

from huggingface_hub import HfApi, constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import filter_repo_objects
from requests import RequestException, Response

from ..errors import ASPError, first_few
from .weights import WEIGHT_FILES, shard_files

_VOCABULARIES = ["tokenizer.json", "vocab*.json", "vocab*.txt", "*.model", "*.tiktoken"]
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", *_VOCABULARIES]
_WAITS = (5, 15, 40)  # seconds, where the hub names none
_LONGEST_WAIT = 60
_TOKENIZER = "a tokenizer"

# PaddleNLP's logger, without importing Paddle.
_logger = logging.getLogger("PaddleNLP")


class Unavailable(Exception):
    """Hugging Face has no such model or cannot be reached: the only grounds for asking another hub."""


@cache
def warn_once(message: str) -> None:
    _logger.warning(message)


def download(name: str, weights: bool) -> Path:
    """The model's folder in Hugging Face's cache, with all its small files, and its weights if asked for."""
    waits = iter(_WAITS)
    while True:
        listed = False
        try:
            repository = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
            commit, files = _list(name)
            listed = True
            return _fetch(name, repository, commit, files, weights)
        except errors.HFValidationError:
            raise Unavailable("Hugging Face allows no such name") from None
        except (RequestException, errors.OfflineModeIsEnabled) as error:
            # For a file, the client wraps the hub's answer in an error about its cache.
            failure = (isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__) or error
        except (OSError, RuntimeError) as error:  # the second from the client's native downloaders
            raise ASPError(f"Cannot download {name!r} to {constants.HF_HUB_CACHE}: {error}") from None

        response = getattr(failure, "response", None)
        cause = _cause(failure, response)
        folder = _cached(repository)
        lacking = _lacking(repository, folder, weights) if folder else []
        if folder and not lacking:
            if not constants.HF_HUB_OFFLINE:
                warn_once(f"{cause}. Using the cached copy of {name!r}.")
            return folder
        if response is not None and _is_busy(response):
            _wait(name, cause, response, next(waits, None))
            continue
        _raise_if_refused(name, failure, response)
        if folder and not listed and lacking == [_TOKENIZER]:
            warn_once(f"{cause}. Using the cached copy of {name!r}, which has no tokenizer.")
            return folder
        if listed or folder:
            rest = f" The cached copy lacks {first_few(lacking)}." if lacking else ""
            raise ASPError(f"Cannot finish downloading {name!r}: {cause}.{rest}")
        raise Unavailable(cause)


def _list(name: str) -> tuple[str, list[str]]:
    """The latest commit, and the files at its top level."""
    api = HfApi()
    info = api.model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    assert info.sha
    files = [one.rfilename for one in info.siblings or ()] or api.list_repo_files(name, revision=info.sha)
    return info.sha, [file for file in files if "/" not in file]


def _fetch(name: str, repository: Path, commit: str, files: list[str], weights: bool) -> Path:
    folder = repository / "snapshots" / commit

    def fetch(wanted: list[str]) -> None:
        # By commit, a cached file costs no request.
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(partial(HfApi().hf_hub_download, name, revision=commit), wanted))

    small = list(filter_repo_objects(files, allow_patterns=_SMALL_FILES))
    _note(_list_path(repository, commit), "\n".join(small))
    fetch(small)
    # Repositories hold the same weights in several formats: take the first.
    if weights and (first := next((file for file in WEIGHT_FILES if file in files), None)):
        fetch([shard.name for shard in shard_files(folder / first) if shard.name in files])
    # Last, so that a failed update leaves the earlier commit in use.
    _note(repository / "refs" / "main", commit)
    return folder


def _list_path(repository: Path, commit: str) -> Path:
    """Where a commit's small files are listed, so that the cache can be checked without the hub."""
    return repository / f"paddlenlp_asp-{commit}.txt"


def _note(path: Path, text: str) -> None:
    """Write in one step, because other ranks read it, and only if possible: a cache may be read-only."""
    with suppress(OSError):
        if not path.is_file() or path.read_bytes() != text.encode():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{uuid4().hex}")
            draft.write_bytes(text.encode())
            draft.replace(path)


def _cached(repository: Path) -> Path | None:
    ref = repository / "refs" / "main"
    folder = repository / "snapshots" / ref.read_text() if ref.is_file() else None
    return folder if folder and folder.is_dir() else None


def _lacking(repository: Path, folder: Path, weights: bool) -> list[str]:
    present = {path.name for path in folder.iterdir() if path.is_file()}
    if (listing := _list_path(repository, folder.name)).is_file():
        lacking = [file for file in listing.read_text("utf-8").splitlines() if file not in present]
    else:
        # Another program cached it, so only what most models have can be looked for.
        lacking = [] if present & {"config.json", "model_config.json"} else ["config.json"]
        if not any(filter_repo_objects(present, allow_patterns=_VOCABULARIES)):
            lacking.append(_TOKENIZER)
    if weights:
        first = next((file for file in WEIGHT_FILES if file in present), None)
        if not first or not all(shard.is_file() for shard in shard_files(folder / first)):
            lacking.append("weights")
    return lacking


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


def _raise_if_refused(name: str, failure: BaseException, response: Response | None) -> None:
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
