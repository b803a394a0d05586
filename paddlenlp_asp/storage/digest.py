"""Short digests of a run's inputs. Checkpoints store them, so a change here needs a new format version."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

_BLOCK_BYTES = 1 << 20
_MAX_BLOCKS = 1024


def digest_of(value: object) -> str:
    """Digest a value that can be written as JSON."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def digest_of_arrays(arrays: Iterable[np.ndarray]) -> str:
    """Digest the bytes of the arrays, without their shapes."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes() + b"\n")
    return digest.hexdigest()[:32]


def digest_of_samples(samples: Iterable[dict[str, np.ndarray]]) -> str:
    """Digest all the arrays of some samples."""
    return digest_of_arrays(values for sample in samples for values in sample.values())


def digest_of_files(paths: Iterable[Path]) -> str:
    """Digest the files' contents. Of a file over 1 GiB, that much is read, at even intervals."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        digest.update(str(size).encode())
        stride = _BLOCK_BYTES * max(math.ceil(size / _BLOCK_BYTES / _MAX_BLOCKS), 1)
        with path.open("rb") as file:
            for start in range(0, size, stride):
                file.seek(start)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:32]
