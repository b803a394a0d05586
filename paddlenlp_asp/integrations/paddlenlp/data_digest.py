"""A digest of a Trainer's training data, by which a checkpoint of other data is told from the run's own."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

import numpy as np
import paddle
from paddlenlp.trainer import Trainer

from ...files import Json
from ...runtime.random_state import own_random_state
from ...storage.digest import digest_of

_SAMPLES = 256


class Digestible(Protocol):
    def digest(self) -> str: ...


def digest_of_training_data(trainer: Trainer) -> Json:
    """Return the entry `samples` of a run's inputs on the first rank, or nothing if it cannot be had.

    A stream may be readable only once. PaddleNLP's data sets for pretraining change with `max_steps`.
    """
    data = trainer.train_dataset
    is_stream = isinstance(data, paddle.io.IterableDataset)
    if trainer.args.process_index != 0 or is_stream or type(data).__module__.startswith("paddlenlp.data."):
        return {}
    # The data set may have no length, or samples that are not plain values.
    with suppress(TypeError, ValueError, AttributeError, RuntimeError), own_random_state(0):
        digest = _digest(data)
        # Samples that are drawn anew at each reading say nothing.
        if digest == _digest(data):
            return {"samples": digest}
    return {}


def _digest(data: paddle.io.Dataset) -> str:
    indices = np.linspace(0, len(data) - 1, min(len(data), _SAMPLES), dtype=int).tolist()
    samples = [json.dumps(data[index], sort_keys=True, default=_plain) for index in indices]
    return digest_of([len(data), samples])


def _plain(value: np.ndarray | Mapping[str, object]) -> object:
    return dict(value) if isinstance(value, Mapping) else value.tolist()
