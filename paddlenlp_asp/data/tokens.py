"""Token ids on disk, as PaddleNLP's preprocessing writes them."""

import io
import os
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import ASPError, explaining
from ..files import user_path
from .folders import files_in, warn_of_unread

_SUFFIXES = (".idx", "_idx.npz", ".bin", "_ids.npy")
_CHUNK_TOKENS = 1 << 14


@dataclass(frozen=True)
class TokenFile:
    """Token ids on disk. They are read a window at a time, since a memory map counts as process memory."""

    path: Path
    dtype: np.dtype
    length: int
    offset: int = 0

    @property
    def name(self) -> str:
        """Its path, for errors."""
        return str(self.path)

    def read(self, start: int, count: int) -> np.ndarray:
        """Return `count` ids from position `start`, or as many as there are."""
        position = self.offset + start * self.dtype.itemsize
        count = min(count, self.length - start)
        return np.fromfile(self.path, self.dtype, count, offset=position).astype(np.int64)

    def ids(self) -> Iterator[int]:
        """Yield all ids from the start."""
        for start in range(0, self.length, _CHUNK_TOKENS):
            yield from self.read(start, _CHUNK_TOKENS).tolist()


def token_files_at(name: str) -> list[TokenFile]:
    """Return the preprocessed data sets that `name` stands for, as their folder, a file or a prefix."""
    path = user_path(name)
    is_folder = name and os.path.isdir(path)
    if is_folder:
        files = [str(file) for file in path.iterdir() if not file.name.startswith(".")]
    else:
        candidates = [f"{path}{suffix}" for suffix in ("", *_SUFFIXES)]
        files = list(filter(os.path.isfile, candidates))[:1]
    prefixes = {file.removesuffix(end) for file in files for end in _SUFFIXES if file.endswith(end)}
    if prefixes and is_folder:
        read = {Path(prefix + suffix) for prefix in prefixes for suffix in _SUFFIXES}
        warn_of_unread([file for file in files_in(path) if file not in read], path)
    return list(map(_open, sorted(prefixes)))


def _open(prefix: str) -> TokenFile:
    """Open `PREFIX_ids.npy`, or else `PREFIX.bin` with its index."""
    array = Path(f"{prefix}_ids.npy")
    with explaining(f"Cannot read the token ids at {prefix}"):
        if array.is_file() or os.path.isfile(f"{prefix}_idx.npz"):
            ids = np.lib.format.open_memmap(array, "r")
            tokens = TokenFile(array, ids.dtype, ids.size, ids.offset)
        else:
            tokens = _open_bin(prefix)
    if tokens.dtype.kind not in "iu":
        raise ASPError(f"{tokens.path} holds {tokens.dtype}, not token ids.")
    return tokens


def _open_bin(prefix: str) -> TokenFile:
    """Read the type and the number of the ids with PaddleNLP's index readers, which print as they go."""
    from paddlenlp.data.indexed_dataset import IndexedDataset, MMapIndexedDataset

    with open(f"{prefix}.idx", "rb") as file, redirect_stdout(io.StringIO()):
        if file.read(7) == b"MMIDIDX":
            index = MMapIndexedDataset.Index(file.name, skip_warmup=True)
            length = 0
            if len(index):
                # The last document starts at this byte, and has this many ids.
                start, size = index[-1]
                length = int(start) // np.dtype(index.dtype).itemsize + int(size)
        else:
            index = IndexedDataset(prefix)
            length = int(index.data_offsets[-1])
    data = Path(f"{prefix}.bin")
    dtype = np.dtype(index.dtype)
    if not 0 <= length * dtype.itemsize <= data.stat().st_size:
        raise ValueError(f"{data} is shorter than its index says.")
    return TokenFile(data, dtype, length)
