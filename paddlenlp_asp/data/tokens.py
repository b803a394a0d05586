"""Token ids on disk, as PaddleNLP's preprocessing writes them."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import ASPError
from ..files import user_path
from .folders import files_in, warn_of_unread

_INDEX_SUFFIXES = (".idx", "_idx.npz")
_DATA_SUFFIXES = (".bin", "_ids.npy")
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


def token_files_at(name: str) -> list[TokenFile]:
    """Return the preprocessed data sets that `name` stands for, as their folder, a file or a prefix."""
    path, suffixes = user_path(name), _INDEX_SUFFIXES + _DATA_SUFFIXES
    if is_folder := bool(name) and os.path.isdir(path):
        files = [str(file) for file in path.iterdir() if not file.name.startswith(".")]
    else:
        files = list(filter(os.path.isfile, (f"{path}{suffix}" for suffix in ("", *suffixes))))[:1]
    prefixes = sorted({file.removesuffix(end) for file in files for end in suffixes if file.endswith(end)})
    if prefixes and is_folder:
        read = {Path(prefix + suffix) for prefix in prefixes for suffix in suffixes}
        warn_of_unread([file for file in files_in(path) if file not in read], path)
    return list(map(_open_indexed, prefixes))


def _open_indexed(prefix: str) -> TokenFile:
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
