"""Calibration batches from a Trainer's training data, which leave its data order and random state alone."""

import inspect
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import paddle
from paddle import distributed
from paddle.io.dataloader.collate import default_collate_fn
from paddlenlp.trainer import Trainer
from paddlenlp.trainer.trainer_utils import has_length

from ...errors import ASPError
from ...masks.arrays import to_host
from ...patches.ranks import fail_together


def draw_batches(trainer: Trainer, count: int) -> list[Any]:
    """Return the first rank's batches on all ranks, whose data may differ or be absent. It is collective."""
    batches: list[Any] = [None]
    if (loader := trainer.callback_handler.train_dataloader) is None:
        if trainer.train_dataset is None and trainer.args.should_load_dataset:
            raise ASPError("A calibrated asp_method draws on the training data, and this Trainer has none.")
        loader = trainer.get_train_dataloader()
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


def _samples(data: Any, count: int, seed: int) -> list[Any]:
    if isinstance(data, paddle.io.IterableDataset) or not has_length(data):
        stream = iter(data)
        if stream is data:
            raise ASPError(
                "The training data can be read only once, so calibrating would take samples from training. "
                "Prune first with prune_model, and train that model."
            )
        return list(islice(stream, count))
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
