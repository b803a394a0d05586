"""From samples to padded batches."""

from collections.abc import Iterable

import numpy as np

from ..pruning.calibration.batches import BATCH_TOKENS
from .metrics import EncodedExample
from .sample_maker import Sample


def first_tokens(samples: Iterable[Sample], tokens: float) -> list[Sample]:
    """Return the first samples, up to the one with which they reach `tokens` tokens."""
    taken = []
    for sample in samples:
        taken.append(sample)
        if (tokens := tokens - len(sample["input_ids"])) <= 0:
            break
    return taken


def in_batches(samples: list[Sample], tokens: int = BATCH_TOKENS) -> list[Sample]:
    """Put samples of about one length into batches of up to `tokens` tokens, padded on the right."""
    return [batch_of([samples[at] for at in group]) for group in batch_indices(samples, tokens)]


def batch_indices(samples: list[Sample], tokens: int = BATCH_TOKENS) -> list[list[int]]:
    """Samples without a mask cannot be padded, so they go together only with those of the same length."""
    groups: list[list[int]] = []
    for at in sorted(range(len(samples)), key=lambda at: _lengths(samples[at]), reverse=True):
        sample, first = samples[at], samples[groups[-1][0] if groups else at]
        fits = groups and (len(groups[-1]) + 1) * len(first["input_ids"]) <= tokens
        if not (fits and ("attention_mask" in sample or _lengths(sample) == _lengths(first))):
            groups.append([])
        groups[-1].append(at)
    return groups


def batch_of(samples: list[Sample]) -> Sample:
    return {name: _padded([sample[name] for sample in samples]) for name in samples[0]}


def _lengths(sample: Sample) -> list[int]:
    return [len(values) for values in sample.values()]


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    length = max(map(len, rows))
    return np.stack([np.pad(row, (0, length - len(row))) for row in rows])


def samples_in(examples: list[EncodedExample]) -> list[Sample]:
    return [sample for example in examples for sample in example.samples]


def tokens_in(examples: list[EncodedExample]) -> int:
    return sum(len(sample["input_ids"]) for sample in samples_in(examples))
