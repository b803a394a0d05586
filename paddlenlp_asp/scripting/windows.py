"""Data sets of fixed-length windows of tokens, in memory that does not grow with the corpus."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import paddle

from ..data.tokens import TokenFile


@dataclass(frozen=True)
class Span:
    """`count` windows from window `first` of a file. An epoch draws `drawn` of them, repeating if need be."""

    tokens: TokenFile
    first: int
    count: int
    drawn: int


class Windows(paddle.io.Dataset):
    """Inputs and their next tokens. PaddleNLP's language-model losses do not shift labels themselves."""

    def __init__(self, spans: Sequence[Span], length: int) -> None:
        self._spans = spans
        self._starts = list(accumulate((span.drawn for span in spans), initial=0))
        """The index of each span's first window, and last the number of all windows."""
        self._length = length

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return self.window(index, epoch=0)

    def window(self, index: int, epoch: int) -> dict[str, np.ndarray]:
        """Return the inputs and the labels of one window of an epoch."""
        which = bisect_right(self._starts, index) - 1
        span = self._spans[which]
        # A source with a small weight carries on where the last epoch left it.
        position = epoch * span.drawn + index - self._starts[which]
        ids = span.tokens.read((span.first + position % span.count) * self._length, self._length + 1)
        return {"input_ids": ids[:-1], "labels": ids[1:]}

    def shuffled(self, samples: int, seed: int) -> "Shuffled":
        """Return `samples` windows, epoch after epoch, each epoch in an order of its own."""
        return Shuffled(self, samples, seed)


@dataclass(eq=False)
class Shuffled(paddle.io.Dataset):
    """The windows of a whole run, in a random order.

    Sample i depends on i and the seed alone, so a resume or another parallel layout sees the same data.
    """

    one_epoch: Windows
    samples: int
    seed: int

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        if index >= self.samples:
            raise IndexError(index)
        size = len(self.one_epoch)
        epoch, position = divmod(int(index), size)
        return self.one_epoch.window(_permuted(position, size, f"{self.seed} {epoch}"), epoch)


def _permuted(index: int, size: int, key: str) -> int:
    """Permute `range(size)` without a table, by a Feistel network that repeats until it lands in range."""
    bits = ((size - 1).bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(4):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            mixed = left ^ int.from_bytes(noise, "little") % (1 << bits)
            left = right
            right = mixed
        index = left << bits | right
        if index < size:
            return index
