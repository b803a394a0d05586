"""Batches from a Trainer's training data, drawn so that its data order and random state stay as they are."""

import copy
import inspect
import math
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np
import paddle
from paddle import distributed
from paddle.io.dataloader.collate import default_collate_fn
from paddlenlp.trainer import Trainer
from paddlenlp.trainer.trainer_utils import has_length

from ...errors import ASPError
from ...masks.arrays import to_host
from ...metadata import config_of
from ...pruning.prune import calibration_tokens
from ...pruning.sparse_model import SparseModel
from ...runtime.patching import add_mixin
from ...runtime.random_state import loader_lock, own_random_state
from ...runtime.ranks import all_gather_objects, fail_together

_HELD_OUT_TOKENS = 2048
_MOST_HELD_OUT_BATCHES = 8
_MOST_SEARCHED = 1000
# No model reads more, so the order of the others need not be drawn.
_MOST_SAMPLES = 1 << 20


@dataclass(frozen=True)
class Draw:
    """Batches on the host, which are the same on all ranks."""

    held_out: list[Any]
    """A few that calibration does not see, with their labels. Empty if it has taken all of the data."""
    calibration: list[Any]


class _ReadAhead:
    """Goes on the loader of a stream, which may be readable only once.

    It keeps a copy of the first batches as they pass. If calibration wants them sooner, it reads ahead, and
    training gets the same batches afterwards.
    """

    asp_is_enough: Callable[[list[Any]], bool]
    asp_first: list[Any]
    asp_ahead: deque[Any]
    asp_stream: Iterator[Any] | None = None
    asp_keeps = True

    def __iter__(self) -> Iterator[Any]:
        try:
            while self.asp_ahead or self._asp_read():
                yield self.asp_ahead.popleft()
        finally:
            self.asp_stream, self.asp_keeps = None, False
            self.asp_ahead.clear()

    def first_batches(self, only_one: bool) -> list[Any]:
        while self.asp_keeps and not (only_one and self.asp_first) and self._asp_read():
            pass
        return self.asp_first[: 1 if only_one else None]

    def _asp_read(self) -> bool:
        if self.asp_stream is None:
            self.asp_stream = _until_exhausted(super().__iter__())  # type: ignore[misc]
        if (batch := next(self.asp_stream, None)) is None:
            return False
        self.asp_ahead.append(batch)
        if self.asp_keeps:
            self.asp_first.append(copy.deepcopy(as_arrays(batch)))
            self.asp_keeps = not self.asp_is_enough(self.asp_first)
        return True


def _until_exhausted(batches: Iterator[Any]) -> Iterator[Any]:
    # `yield from` would call __iter__, and DistDataLoader is its own iterator.
    with suppress(StopIteration):
        while True:
            yield next(batches)


def keep_first_batches(trainer: Trainer, loader: Any, sparse: SparseModel) -> None:
    """If the training data is a stream, have its `loader` keep this rank's share of a draw."""
    is_stream = isinstance(trainer.train_dataset, paddle.io.IterableDataset)
    if trainer.args.distributed_dataloader:
        is_stream = any(all_gather_objects(is_stream))
    if not is_stream or isinstance(loader, _ReadAhead):
        return
    ranks, tokens = trainer.args.dataset_world_size, calibration_tokens(sparse)

    def is_enough(batches: list[Any]) -> bool:
        if count := sparse.settings.calibration_samples:
            return (len(batches) - 1) * ranks * trainer.args.per_device_train_batch_size >= count
        return (
            sparse.settings.method == "magnitude"
            or ranks * sum(_tokens_in(trainer, batch) for batch in batches[1:]) >= tokens
        )

    add_mixin(loader, _ReadAhead)
    loader.asp_is_enough, loader.asp_first, loader.asp_ahead = is_enough, [], deque()


def has_read_ahead(loader: Any) -> bool:
    return isinstance(loader, _ReadAhead) and bool(loader.asp_ahead)


def draw(trainer: Trainer, sparse: SparseModel, with_calibration: bool) -> Draw:
    """Draw by the Trainer's seed, so that each call holds out the same batches. It is collective."""
    loader, count = trainer.callback_handler.train_dataloader, sparse.settings.calibration_samples
    tokens = calibration_tokens(sparse) if with_calibration else 0
    # A stream that has a length and is in its second epoch has shown that it can be read again.
    if isinstance(loader, _ReadAhead) and not (has_length(loader) and _past_first_epoch(trainer, loader)):
        return _from_stream(trainer, loader, count, tokens)
    drawn: list[Any] = [None]
    with fail_together(), apart_from_training(trainer):
        if distributed.get_rank() == 0:
            drawn = [_from_data_set(trainer, loader, count, tokens)]
    if distributed.get_world_size() > 1:
        distributed.broadcast_object_list(drawn, 0)
    return drawn[0]


@contextmanager
def apart_from_training(trainer: Trainer) -> Iterator[None]:
    """Use a separate random state inside, while the loader's thread, which may draw from it too, waits."""
    with loader_lock(trainer.callback_handler.train_dataloader), own_random_state(trainer.args.seed):
        yield


def model_inputs(trainer: Trainer, batch: Any) -> Any:
    """Return the batch without the entries that only a criterion or `compute_loss` reads."""
    if not isinstance(batch, Mapping):
        return batch
    parameters = inspect.signature(trainer.model.forward).parameters
    takes_any = any(param.kind is param.VAR_KEYWORD for param in parameters.values())
    names = [name for name in batch if name in parameters or (takes_any and name not in trainer.label_names)]
    return {name: batch[name] for name in names}


def _past_first_epoch(trainer: Trainer, loader: Any) -> bool:
    return trainer.state.global_step * trainer.args.gradient_accumulation_steps >= len(loader)


def _from_stream(trainer: Trainer, loader: _ReadAhead, count: int | None, tokens: int) -> Draw:
    """Take the first batches in the order of the stream, which deals them out to the ranks in turn."""
    own = loader.first_batches(only_one=not (count or tokens))
    by_rank = dict(all_gather_objects((trainer.args.dataset_rank, own)))
    turns = zip_longest(*(by_rank[rank] for rank in sorted(by_rank)))
    batches = [batch for turn in turns for batch in turn if batch is not None]
    if count:
        used = math.ceil(count / trainer.args.per_device_train_batch_size)
        return Draw(batches[used : used + 1], batches[:used])
    totals = np.cumsum([_tokens_in(trainer, batch) for batch in batches[1:]])
    calibration = batches[1 : np.searchsorted(totals, tokens) + 2]
    return Draw(batches[:1], calibration) if calibration or not tokens else Draw([], batches)


def _from_data_set(trainer: Trainer, loader: Any, count: int | None, tokens: int) -> Draw:
    # Unlike train_dataset, the loader's has lost the columns that the model does not take.
    data = loader.dataset if has_length(getattr(loader, "dataset", None)) else trainer.train_dataset
    if data is None:
        raise ASPError("Calibration draws on train_dataset, and this Trainer has none.")
    # The scripts' data set has one entry for each sample of the run, whether that is too few or many epochs.
    data = data if count else getattr(data, "one_epoch", data)
    samples = shuffled(data, count or 0, trainer.args.seed)
    most = _MOST_HELD_OUT_BATCHES * trainer.args.per_device_train_batch_size
    if count:
        chosen = list(islice(samples, count))
        others = islice(_unlike(chosen, islice(samples, _MOST_SEARCHED)), most)
        return Draw(
            _collated(trainer, loader, others, _HELD_OUT_TOKENS), _collated(trainer, loader, chosen, math.inf)
        )
    # Hold out no more than a tenth of a small data set.
    kept = list(islice(samples, min(most, math.ceil((len(data) - 1) / 10)) if has_length(data) else most))
    held_out = _collated(trainer, loader, kept, _HELD_OUT_TOKENS)
    # If all samples are alike, nothing else is left to calibrate on.
    return Draw(held_out, _collated(trainer, loader, _unlike(kept, samples), tokens) or held_out)


def _unlike(taken: list[Any], samples: Iterable[Any]) -> Iterator[Any]:
    """Leave out the samples that repeat one of `taken`."""
    seen = {pickle.dumps(as_arrays(sample)) for sample in taken}
    return (sample for sample in samples if pickle.dumps(as_arrays(sample)) not in seen)


def shuffled(data: Any, count: int, seed: int) -> Iterator[Any]:
    """Yield `count` random samples, then the others in a random order. A stream keeps its own order."""
    if isinstance(data, paddle.io.IterableDataset) or not has_length(data):
        return iter(data)
    generator = np.random.default_rng(seed)
    first, others = (
        generator.choice(len(data), min(size, len(data)), False) for size in (count, _MOST_SAMPLES)
    )
    return (data[int(index)] for index in chain(first, others[~np.isin(others, first)]))


def _collated(trainer: Trainer, loader: Any, samples: Iterable[Any], tokens: float) -> list[Any]:
    """Return batches of `samples`, until they have `tokens` tokens."""
    collate = getattr(loader, "collate_fn", trainer.data_collator) or default_collate_fn
    batches, samples = [], iter(samples)
    while tokens > 0 and (rows := list(islice(samples, trainer.args.per_device_train_batch_size))):
        # A collator may change its samples, and the last ones are collated twice.
        found = _tokens_in(trainer, batch := as_arrays(collate(copy.deepcopy(rows))))
        if found > tokens:
            batch = as_arrays(collate(rows[: math.ceil(len(rows) * tokens / found)]))
        batches.append(batch)
        tokens -= max(found, 1)
    return batches


def _tokens_in(trainer: Trainer, batch: Any) -> int:
    """Count the tokens that are not padding. Of features or images, count the rows."""
    named = (
        batch
        if isinstance(batch, Mapping)
        else dict(enumerate(batch if isinstance(batch, list) else [batch]))
    )
    if np.ndim(mask := named.get("attention_mask", ())) == 2:
        return np.count_nonzero(mask)
    arrays = [value for value in named.values() if isinstance(value, np.ndarray)]
    main = np.asarray(named.get("input_ids", max(arrays, key=np.size, default=1)))
    if main.dtype.kind not in "iu":
        return math.prod(main.shape[:-1])
    return np.count_nonzero(main != getattr(config_of(trainer.model), "pad_token_id", None))


def as_arrays(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: as_arrays(item) for name, item in value.items()}
    return list(map(as_arrays, value)) if isinstance(value, (list, tuple)) else to_host(value)
