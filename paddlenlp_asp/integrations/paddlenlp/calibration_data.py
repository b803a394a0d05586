"""Calibration batches from a Trainer's training data, which leave its data order and random state alone."""

import copy
import inspect
import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import paddle
from paddle import distributed
from paddle.io.dataloader.collate import default_collate_fn
from paddlenlp.trainer import Trainer
from paddlenlp.trainer.trainer_utils import has_length

from ...errors import ASPError
from ...masks.arrays import to_host
from ...patches.patching import add_mixin
from ...patches.ranks import all_gather_objects, fail_together


class _ReadAhead:
    """Goes on the loader of a stream, which may be readable only once.

    It keeps a copy of the first batches as they pass. If calibration wants them sooner, it reads ahead, and
    training gets the same batches afterwards.
    """

    asp_copy: Callable[[Any], Any]
    asp_wanted: int
    asp_first: list[Any]
    asp_ahead: deque[Any]
    asp_stream: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        try:
            while self.asp_ahead or self._asp_read():
                yield self.asp_ahead.popleft()
        finally:
            self.asp_stream, self.asp_wanted = None, len(self.asp_first)
            self.asp_ahead.clear()

    def first_batches(self, count: int) -> list[Any]:
        while len(self.asp_first) < min(count, self.asp_wanted) and self._asp_read():
            pass
        return self.asp_first[:count]

    def _asp_read(self) -> bool:
        if self.asp_stream is None:
            self.asp_stream = _until_exhausted(super().__iter__())  # type: ignore[misc]
        if (batch := next(self.asp_stream, None)) is None:
            return False
        self.asp_ahead.append(batch)
        if len(self.asp_first) < self.asp_wanted:
            self.asp_first.append(self.asp_copy(batch))
        return True


def _until_exhausted(batches: Iterator[Any]) -> Iterator[Any]:
    # `yield from` would call __iter__, and DistDataLoader is its own iterator.
    with suppress(StopIteration):
        while True:
            yield next(batches)


def keep_first_batches(trainer: Trainer, loader: Any, samples: int) -> None:
    """If the training data is a stream, have its `loader` keep enough batches to calibrate on."""
    is_stream = isinstance(trainer.train_dataset, paddle.io.IterableDataset)
    if trainer.args.distributed_dataloader:
        is_stream = any(all_gather_objects(is_stream))
    if is_stream and not isinstance(loader, _ReadAhead):
        add_mixin(loader, _ReadAhead)
        loader.asp_copy = lambda batch: copy.deepcopy(_model_inputs(trainer, batch))
        loader.asp_wanted = _batches_on_each_rank(trainer, samples)
        loader.asp_first, loader.asp_ahead = [], deque()


def has_read_ahead(loader: Any) -> bool:
    return isinstance(loader, _ReadAhead) and bool(loader.asp_ahead)


def draw_batches(trainer: Trainer, count: int) -> list[Any]:
    """Return the same batches on all ranks, whose data may differ or be absent. It is collective."""
    batches: list[Any] = [None]
    if (loader := trainer.callback_handler.train_dataloader) is None:
        if trainer.train_dataset is None and trainer.args.should_load_dataset:
            raise ASPError("A calibrated asp_method draws on the training data, and this Trainer has none.")
        loader = trainer.callback_handler.train_dataloader = trainer.get_train_dataloader()
    # A stream that has a length and is in its second epoch has shown that it can be read again.
    if isinstance(loader, _ReadAhead) and not (has_length(loader) and _past_first_epoch(trainer, loader)):
        return _first_of_stream(trainer, loader, count)
    with fail_together(), _own_random_state(trainer.args.seed):
        if distributed.get_rank() == 0:
            # Unlike train_dataset, the loader's has lost the columns that the model does not take.
            data = getattr(loader, "dataset", None)
            samples = _samples(data if has_length(data) else trainer.train_dataset, count, trainer.args.seed)
            size = trainer.args.per_device_train_batch_size
            collate = getattr(loader, "collate_fn", trainer.data_collator) or default_collate_fn
            collated = (collate(samples[at : at + size]) for at in range(0, len(samples), size))
            batches = [[_model_inputs(trainer, batch) for batch in collated]]
    if distributed.get_world_size() > 1:
        distributed.broadcast_object_list(batches, 0)
    return batches[0]


def _past_first_epoch(trainer: Trainer, loader: Any) -> bool:
    return trainer.state.global_step * trainer.args.gradient_accumulation_steps >= len(loader)


def _batches_on_each_rank(trainer: Trainer, samples: int) -> int:
    return math.ceil(samples / (trainer.args.per_device_train_batch_size * trainer.args.dataset_world_size))


def _first_of_stream(trainer: Trainer, loader: _ReadAhead, count: int) -> list[Any]:
    """Return the first batches in the order of the stream, which deals them out to the ranks in turn."""
    own = loader.first_batches(_batches_on_each_rank(trainer, count))
    by_rank = dict(all_gather_objects((trainer.args.dataset_rank, own)))
    turns = zip_longest(*(by_rank[rank] for rank in sorted(by_rank)))
    batches = [batch for turn in turns for batch in turn if batch is not None]
    return batches[: math.ceil(count / trainer.args.per_device_train_batch_size)]


def _samples(data: Any, count: int, seed: int) -> list[Any]:
    if isinstance(data, paddle.io.IterableDataset) or not has_length(data):
        return list(islice(data, count))
    chosen = np.random.default_rng(seed).choice(len(data), min(count, len(data)), replace=False)
    return [data[int(index)] for index in chosen]


def _model_inputs(trainer: Trainer, batch: Any) -> Any:
    """Return the batch on the host, without the entries that only a criterion or `compute_loss` reads."""
    if not isinstance(batch, Mapping):
        return list(map(to_host, batch)) if isinstance(batch, (list, tuple)) else to_host(batch)
    parameters = inspect.signature(trainer.model.forward).parameters
    takes_any = any(param.kind is param.VAR_KEYWORD for param in parameters.values())
    names = [name for name in batch if name in parameters or (takes_any and name not in trainer.label_names)]
    return {name: to_host(batch[name]) for name in names}


@contextmanager
def _own_random_state(seed: int) -> Iterator[None]:
    """Use a separate random state inside, because a data set or a collator may draw random numbers."""
    python, numpy = random.getstate(), np.random.get_state()
    paddles = {device: paddle.get_rng_state(device) for device in {"cpu", paddle.get_device()}}
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for device, state in paddles.items():
            paddle.set_rng_state(state, device)
