"""Counting the tokens of samples, and putting samples into padded batches."""

import math
from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from ..pruning.calibration.batches import BATCH_TOKENS
from ..runtime.outputs import IGNORED_LABEL
from .metrics import EncodedExample
from .sample_maker import Sample

Batch = dict[str, np.ndarray]
"""A model's inputs for several samples, padded on the right."""
_Item = TypeVar("_Item", Sample, EncodedExample)


def tokens_in(items: Iterable[_Item]) -> int:
    """Return the number of tokens in some samples, or in the samples of some examples."""
    return sum(map(_length, items))


def first_tokens(items: Iterable[_Item], tokens: float) -> list[_Item]:
    """Return the first samples or examples, up to the one with which they reach `tokens` tokens."""
    taken = []
    for item in items:
        taken.append(item)
        tokens -= _length(item)
        if tokens <= 0:
            break
    return taken


def samples_in(examples: list[EncodedExample]) -> list[Sample]:
    """Return the samples of all `examples`, in their order."""
    return [sample for example in examples for sample in example.samples]


def in_batches(samples: list[Sample], tokens: int = BATCH_TOKENS) -> list[Batch]:
    """Put samples of about one length into batches of up to `tokens` tokens."""
    return [batch_of([samples[at] for at in group]) for group in batch_indices(samples, tokens)]


def batch_indices(samples: list[Sample], tokens: int = BATCH_TOKENS) -> list[list[int]]:
    """Return the indices of the samples in each batch, with the longest samples first."""
    lengths = [list(map(len, sample.values())) for sample in samples]
    groups: list[list[int]] = []
    room = 0
    for at in sorted(range(len(samples)), key=lengths.__getitem__, reverse=True):
        # A sample without a mask cannot be padded, so it goes only with those of the same length.
        if room > 0 and ("attention_mask" in samples[at] or lengths[at] == lengths[groups[-1][0]]):
            groups[-1].append(at)
        else:
            groups.append([at])
            room = tokens // _length(samples[at])
        room -= 1
    return groups


def batch_of(samples: list[Sample], multiple: int = 1) -> Batch:
    """Pad `samples` to the longest one's length, rounded up to a `multiple`. Padding has no labels."""
    batch = {}
    for name in samples[0]:
        rows = [sample[name] for sample in samples]
        length = math.ceil(max(map(len, rows)) / multiple) * multiple
        padding = IGNORED_LABEL if name == "labels" else 0
        batch[name] = np.stack([np.pad(row, (0, length - len(row)), constant_values=padding) for row in rows])
    return batch


def _length(item: Sample | EncodedExample) -> int:
    if isinstance(item, EncodedExample):
        return tokens_in(item.samples)
    return len(item["input_ids"])
