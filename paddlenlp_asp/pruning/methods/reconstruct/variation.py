"""Varied copies of the calibration text, which stand in for text of other kinds.

A few thousand tokens show a small part of the vocabulary, and little of what the heads that copy earlier
tokens do. A model that is fitted to them alone loses most on rare words and on text that repeats itself.
"""

from dataclasses import replace

import numpy as np
import paddle

from ....masks.arrays import to_host
from ...calibration.batches import CalibrationBatch

# A token is rare below this share of the text.
_RARE = 1e-3
# In each copy, this share of the rare tokens is renamed.
_RENAMED = 0.55
# This share of the passages repeats an earlier one.
_REPEATED = 0.25
_PASSAGE_TOKENS = 16


def varied_copies(batches: list[CalibrationBatch]) -> list[CalibrationBatch]:
    """Return a copy of every third batch of unpadded token ids. It is the same on all ranks."""
    usable = [batch for batch in batches if batch.real is None and _has_ids(batch)]
    if not usable:
        return []
    ids = [to_host(batch.kwargs["input_ids"]) for batch in usable]
    is_rare = rare_tokens(ids)
    random = np.random.default_rng(0)
    copies = []
    for batch, rows in zip(usable[::3], ids[::3], strict=True):
        varied = paddle.to_tensor(varied_rows(rows, is_rare, random))
        copies.append(replace(batch, kwargs=batch.kwargs | {"input_ids": varied}, is_varied=True))
    return copies


def rare_tokens(ids: list[np.ndarray]) -> np.ndarray:
    """Return for each id, up to the largest in a text, whether it is rare in that text."""
    counts = np.bincount(np.concatenate([rows.ravel() for rows in ids]))
    return counts < _RARE * counts.sum()


def varied_rows(rows: np.ndarray, is_rare: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return a copy of `rows` in which some rare tokens have another id, and some passages are repeats."""
    vocabulary = len(is_rare)
    is_renamed = is_rare & (random.random(vocabulary) < _RENAMED)
    new_ids = np.where(is_renamed, random.integers(vocabulary, size=vocabulary), np.arange(vocabulary))
    rows = rows.copy()
    # The special tokens at the two ends stay.
    rows[:, 1:-1] = new_ids[rows[:, 1:-1]]
    for row in rows:
        for start in range(1 + _PASSAGE_TOKENS, len(row) - _PASSAGE_TOKENS, _PASSAGE_TOKENS):
            if random.random() < _REPEATED:
                earlier = random.integers(1, start - _PASSAGE_TOKENS + 1)
                row[start : start + _PASSAGE_TOKENS] = row[earlier : earlier + _PASSAGE_TOKENS]
    return rows


def _has_ids(batch: CalibrationBatch) -> bool:
    ids = batch.kwargs.get("input_ids")
    return isinstance(ids, paddle.Tensor) and ids.ndim == 2 and ids.is_integer()
