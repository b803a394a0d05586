"""A corpus as one flat run of token ids on disk."""

import hashlib
import io
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ..checkpoint.output_folder import partial_folder
from ..errors import ASPError, naming_write_errors
from ..files import user_path
from .chats import holds_chats, read_chats
from .corpus_folder import files_in, warn_of_unread
from .documents import RawText

_INDEX_SUFFIXES = (".idx", "_idx.npz")
_DATA_SUFFIXES = (".bin", "_ids.npy")
# It is in each cached file's name, so that a change of format or tokenising never reads an old file.
_CACHE_VERSION = 2
_CHUNK_TOKENS = 1 << 14


@dataclass(frozen=True)
class TokenFile:
    """Token ids on disk. They are read a window at a time, since a memory map counts as process memory."""

    path: Path
    dtype: np.dtype
    length: int
    offset: int = 0

    def read(self, start: int, count: int) -> np.ndarray:
        position = self.offset + start * self.dtype.itemsize
        return np.fromfile(self.path, self.dtype, count, offset=position).astype(np.int64)

    def chunks(self, most: float = math.inf) -> Iterator[np.ndarray]:
        """Yield the ids from the start, a few thousand at a time, and no more than `most` in all."""
        end = int(min(self.length, most))
        return (self.read(start, min(_CHUNK_TOKENS, end - start)) for start in range(0, end, _CHUNK_TOKENS))


def indexed_prefixes(name: str) -> list[str]:
    """Return PaddleNLP's preprocessed data sets that `name` stands for, as a folder, file or prefix."""
    path = user_path(name)
    suffixes = _INDEX_SUFFIXES + _DATA_SUFFIXES
    if name and path.is_dir():
        files = [str(file) for file in path.iterdir() if not file.name.startswith(".")]
    else:
        files = [file for file in (f"{path}{suffix}" for suffix in ("", *suffixes)) if os.path.isfile(file)]
        files = files[:1]
    return sorted({file.removesuffix(end) for file in files for end in suffixes if file.endswith(end)})


def sources_at(name: str, encoding: str | None) -> Sequence[RawText | TokenFile]:
    """Return the preprocessed data sets that `name` stands for, or else its text."""
    if not (prefixes := indexed_prefixes(name)):
        return [RawText.at(name, encoding)]
    if (folder := user_path(name)).is_dir():
        read = {Path(prefix + suffix) for prefix in prefixes for suffix in _INDEX_SUFFIXES + _DATA_SUFFIXES}
        warn_of_unread([path for path in files_in(folder) if path not in read], folder)
    return [open_indexed(prefix) for prefix in prefixes]


def check_text(name: str, encoding: str | None) -> None:
    """Raise if `name` is missing, or if its text starts wrongly. It does not import Paddle."""
    if not indexed_prefixes(name):
        text = RawText.at(name, encoding)
        next(read_chats(text) if holds_chats(text) else text.chunks(), None)


def open_indexed(prefix: str) -> TokenFile:
    index, data = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
    try:
        if os.path.isfile(ids_path := f"{prefix}_ids.npy"):
            ids = np.lib.format.open_memmap(ids_path, "r")
            tokens = TokenFile(Path(ids_path), ids.dtype, ids.size, ids.offset)
        elif index.is_file() and data.is_file():
            tokens = _open_bin(prefix)
        else:
            missing = data if index.is_file() else index if data.is_file() else ids_path
            raise ASPError(f"{missing} is missing.")
    except Exception as error:  # NumPy's and PaddleNLP's readers fail in a dozen ways
        raise ASPError(f"Cannot read the token ids at {prefix}: {error}") from None
    if tokens.dtype.kind not in "iu":
        raise ASPError(f"{tokens.path} holds {tokens.dtype}, not token ids.")
    return tokens


def _open_bin(prefix: str) -> TokenFile:
    """Read the type and the number of the ids with PaddleNLP's index readers, which print as they go."""
    from paddlenlp.data import indexed_dataset

    with open(f"{prefix}.idx", "rb") as file:
        is_mapped = file.read(7) == b"MMIDIDX"
    with redirect_stdout(io.StringIO()):
        if is_mapped:
            index = indexed_dataset.MMapIndexedDataset.Index(f"{prefix}.idx", skip_warmup=True)
            start, size = index[-1] if len(index) else (0, 0)
            length = int(start) // np.dtype(index.dtype).itemsize + int(size)
        else:
            index = indexed_dataset.IndexedDataset(prefix)
            length = int(index.data_offsets[-1])
    tokens = TokenFile(Path(f"{prefix}.bin"), np.dtype(index.dtype), length)
    if not 0 <= length * tokens.dtype.itemsize <= tokens.path.stat().st_size:
        raise ASPError(f"{tokens.path} is shorter than its index says.")
    return tokens


def tokenize(text: RawText, tokenizer: Any, cache: Path) -> TokenFile:
    """Write the ids to `cache`, with the end-of-text token after each document, unless they are there."""
    probe = encode(tokenizer, " Casing, spaces  and 123 é 字\n")
    key = (text.fingerprint(), sorted(tokenizer.get_vocab().items()), tokenizer.eos_token_id, probe)
    path = cache / f"tokens-v{_CACHE_VERSION}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.uint32"
    dtype = np.dtype("<u4")
    if not path.is_file():
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        progress = tqdm(desc="Tokenizing", unit=" chars", unit_scale=True)
        with partial_folder(path) as scratch, naming_write_errors(path), progress:
            with open(partial := Path(scratch, "tokens"), "wb") as file:
                for chunk in text.chunks():
                    ids = encode(tokenizer, chunk.text) + (end if chunk.ends_document else [])
                    file.write(np.array(ids, dtype).tobytes())
                    progress.update(len(chunk.text))
            partial.replace(path)
    return TokenFile(path, dtype, path.stat().st_size // dtype.itemsize)


def encode(tokenizer: Any, text: str) -> list[int]:
    # Unlike a call, `encode` takes the same arguments in all of PaddleNLP's classes.
    run = tokenizer.encode if type(tokenizer).__module__.startswith("paddlenlp.") else tokenizer
    return run(text, add_special_tokens=False, verbose=False)["input_ids"]
