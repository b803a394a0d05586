"""Which text is held out. Nothing may calibrate or train on the text that scores it.

A row goes by the hash of its content. So it stays with its copies, in any file, order and format.
Running text has no rows, and goes by position.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING

from ..storage.digest import digest_of

if TYPE_CHECKING:
    from ..tasks.sample_maker import Sample

HELD_OUT_TOKENS = 4096
"""How much of the held-out tenth of a text is usually read."""
_HELD_OUT_EVERY = 10


def is_held_out(content: str) -> bool:
    """Return whether a row is in the tenth that `prune` and `recover` do not learn from."""
    return zlib.crc32(content.encode()) % _HELD_OUT_EVERY == 0


def quarter_of(key: str) -> int:
    """Return a row's quarter, from 0 to 3. This hash is another, so each quarter has its held-out tenth."""
    return int(digest_of(key), 16) % 4


def hold_out(samples: list[Sample], count: int) -> tuple[list[Sample], list[Sample]]:
    """Return the samples to learn from, and the `count` with the lowest hashes together with their copies.

    Some always stay to learn from. So if all samples are alike, none is held out.
    """
    hashes = [zlib.crc32(sample["input_ids"].tobytes()) for sample in samples]
    lowest = set(sorted(hashes)[:count]) - {max(hashes, default=None)}
    pairs = list(zip(samples, hashes, strict=True))
    others = [sample for sample, value in pairs if value not in lowest]
    return others, [sample for sample, value in pairs if value in lowest]


def split_running_text(ids: Iterator[int]) -> tuple[Iterator[int], Iterator[int]]:
    """Return the ids to learn from, and the held-out ones: the last tenth of the text's beginning.

    That needs no reading to the end.
    """
    beginning = list(islice(ids, _HELD_OUT_EVERY * HELD_OUT_TOKENS))
    cut = len(beginning) - len(beginning) // _HELD_OUT_EVERY
    return chain(beginning[:cut], ids), iter(beginning[cut:])
