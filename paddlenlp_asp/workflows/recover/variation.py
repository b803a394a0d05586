"""More text made from a user's text, for a student that would otherwise learn a small file by heart."""

import numpy as np
import paddle

from ...pruning.methods.reconstruct.variation import rare_tokens, varied_rows
from ...tasks.sample_maker import Sample

_UNCHANGED_EVERY = 4
_RENAMED_SHARE = 0.5
_SHORTEST_PASSAGE = 3
_MOST_TOKENS = 1 << 22


def padded_size(batches: list[Sample]) -> int:
    """Return the number of tokens in `batches`, with their padding."""
    return sum(batch["input_ids"].size for batch in batches)


class VariedBatches(paddle.io.Dataset):
    """At least `count` batches: the user's own, and in most later passes a new variant of each.

    A variant keeps the shape and the special tokens of its batch. Its other tokens are passages from all
    through the text, and every second variant has rare words renamed. A batch depends on its index alone.
    """

    def __init__(self, batches: list[Sample], count: int, special_ids: list[int]) -> None:
        self._batches = batches
        self._count = max(count, len(batches))
        self._special_ids = special_ids
        # Of a long text, the passages come from every so many batches.
        spread = batches[:: 1 + padded_size(batches) // _MOST_TOKENS]
        self._tokens = np.concatenate([batch["input_ids"][self._is_text(batch)] for batch in spread])
        self._is_rare = rare_tokens([self._tokens]) if self._tokens.size else None

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Sample:
        """Return one of the user's batches, or a variant of it, by the pass that `index` falls in."""
        passes, position = divmod(int(index), len(self._batches))
        batch = self._batches[position]
        if passes % _UNCHANGED_EVERY == 0 or self._is_rare is None:
            return batch
        random = np.random.default_rng(index)
        ids = batch["input_ids"]
        rows = self._passages(ids.shape, random)
        if random.random() < _RENAMED_SHARE:
            renamed = varied_rows(rows, self._is_rare, random)
            # A word keeps its own id if its new one is that of a special token.
            rows = np.where(np.isin(renamed, self._special_ids), rows, renamed)
        return batch | {"input_ids": np.where(self._is_text(batch), rows, ids)}

    def _passages(self, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
        """Fill each row with about four passages, each from a random place in the text."""
        size = shape[0] * shape[1]
        longest = max(shape[1] // 3, _SHORTEST_PASSAGE) + _SHORTEST_PASSAGE
        lengths = random.integers(_SHORTEST_PASSAGE, longest, size // _SHORTEST_PASSAGE + 1)
        offsets = np.repeat(random.integers(len(self._tokens), size=len(lengths)), lengths)[:size]
        return self._tokens[(offsets + np.arange(size)) % len(self._tokens)].reshape(shape)

    def _is_text(self, batch: Sample) -> np.ndarray:
        """Return True for each token that is neither special nor padding."""
        return ~np.isin(batch["input_ids"], self._special_ids) & np.bool_(batch.get("attention_mask", True))
