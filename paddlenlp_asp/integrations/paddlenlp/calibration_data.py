"""Batches from a Trainer's training data, drawn so that its data order and random state stay as they are.

A sample or a batch is an `object` here, because a user's data set and collator may give any kind.
"""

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
from paddle import distributed, nn
from paddle.io import DataLoader, Dataset, IterableDataset
from paddle.io.dataloader.collate import default_collate_fn
from paddlenlp.trainer import Trainer
from paddlenlp.trainer.trainer_utils import has_length

from ...errors import ASPError, first_few, summary
from ...masks.arrays import to_host
from ...metadata import config_of
from ...pruning.calibration.pipeline import cannot_calibrate
from ...pruning.prune import calibration_tokens
from ...pruning.sparse_model import SparseModel
from ...runtime.layers import evaluating_with, hooked
from ...runtime.outputs import inputs_by_name, text_reader
from ...runtime.patching import add_mixin
from ...runtime.random_state import loader_lock, own_random_state
from ...runtime.ranks import all_gather_objects, fail_together, from_first_rank

_HELD_OUT_TOKENS = 2048
_MOST_HELD_OUT_BATCHES = 8
# How many samples are searched for some that differ from those of calibration.
_MOST_SEARCHED = 1000
# No model reads more, so the order of the others need not be drawn.
_MOST_SAMPLES = 1 << 20


@dataclass(frozen=True)
class Draw:
    """Batches on the host, which are the same on all ranks."""

    held_out: list[object]
    """A few that calibration does not see, with their labels. Empty if it has taken all of the data."""
    calibration: list[object]


def draw(trainer: Trainer, sparse: SparseModel, with_calibration: bool) -> Draw:
    """Draw batches by the Trainer's seed, so that each call holds out the same ones. It is collective.

    Calibration gets `asp_calibration_samples` samples, or else a number of tokens. Without
    `with_calibration`, only the held-out batches are sure to be complete.
    """
    loader = trainer.callback_handler.train_dataloader
    count = sparse.settings.calibration_samples
    tokens = calibration_tokens(sparse) if with_calibration else 0
    if isinstance(loader, _ReadAhead):
        # A stream that has a length and is in its second epoch has shown that it can be read again.
        batches_read = trainer.state.global_step * trainer.args.gradient_accumulation_steps
        if not (has_length(loader) and batches_read >= len(loader)):  # type: ignore[arg-type]
            return _from_stream(trainer, loader, count, tokens)
    drawn = Draw([], [])
    with fail_together(), apart_from_training(trainer):
        if distributed.get_rank() == 0:
            drawn = _from_data_set(trainer, loader, count, tokens)
    return from_first_rank(drawn)


@contextmanager
def apart_from_training(trainer: Trainer) -> Iterator[None]:
    """Use a separate random state inside, while the loader's thread, which may draw from it too, waits."""
    with loader_lock(trainer.callback_handler.train_dataloader), own_random_state(trainer.args.seed):
        yield


def model_inputs(trainer: Trainer, sparse: SparseModel, batches: list[Any]) -> list[object]:
    """Return the batches without the entries that only a criterion or `compute_loss` reads.

    If the tokens are not a batch's own `input_ids`, as in pairs of query and passage, return the calls of
    the encoder that they lead to. Each is one text, so it loses its padding, and runs each block once.
    """
    if not (batches and isinstance(batches[0], Mapping)):
        return batches
    parameters = inspect.signature(sparse.model.forward).parameters
    names = set().union(*batches)
    labels = set(trainer.label_names)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        names -= labels.difference(parameters)
    else:
        names &= parameters.keys()
    reader = text_reader(trainer.model)
    if not {candidate.weight for candidate in sparse.chosen} <= set(reader.parameters()):
        reader = trainer.model
    if names <= labels or "input_ids" in inspect.signature(reader.forward).parameters.keys() - names:
        return _calls_of(reader, trainer, sparse, batches)
    return [{name: batch[name] for name in batch if name in names} for batch in batches]


def _calls_of(layer: nn.Layer, trainer: Trainer, sparse: SparseModel, batches: list[Any]) -> list[object]:
    """Return the arguments of each call of `layer` while the Trainer computes the loss of `batches`."""
    calls = []

    def record(_: nn.Layer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        calls.append(as_arrays(inputs_by_name(layer, args, kwargs)))

    with (
        apart_from_training(trainer),
        evaluating_with(trainer.model, sparse.layout().full),
        paddle.no_grad(),
        trainer.autocast_smart_context_manager(),
        hooked([layer], record, before=True),
    ):
        for batch in batches:
            try:
                trainer.compute_loss(trainer.model, as_tensors(batch))
            except Exception as error:  # a Trainer with a training_step of its own may fail here in any way
                where = f"on batches of {first_few(batch)}, on which compute_loss fails ({summary(error)})"
                raise cannot_calibrate(sparse.settings, where) from error
    return calls


def as_tensors(value: object, rows: int | None = None) -> Any:
    """Turn a batch's arrays into tensors, repeated to fill the `rows` that a pipeline or a mesh needs."""

    def convert(item: object) -> object:
        if not isinstance(item, np.ndarray) or item.dtype.kind not in "fiub":
            return item
        if rows:
            item = np.resize(item, (rows, *item.shape[1:]))
        return paddle.to_tensor(item)

    return paddle.utils.map_structure(convert, value)


def as_arrays(value: object) -> Any:
    """Return a sample or a batch with NumPy arrays on the host in the place of its tensors."""
    if isinstance(value, Mapping):
        return {name: as_arrays(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(as_arrays, value))
    return to_host(value)


def _tokens_in(trainer: Trainer, batch: Any) -> int:
    """Count the tokens that are not padding. Of features or images, count the rows."""
    if not isinstance(batch, Mapping):
        batch = dict(enumerate(batch if isinstance(batch, list) else [batch]))
    texts = [value for value in batch.values() if isinstance(value, Mapping)]
    if texts:
        return sum(_tokens_in(trainer, text) for text in texts)
    mask = batch.get("attention_mask", ())
    if np.ndim(mask) == 2:
        return np.count_nonzero(mask)
    arrays = [value for value in batch.values() if isinstance(value, np.ndarray)]
    main = np.asarray(batch.get("input_ids", max(arrays, key=np.size, default=1)))
    if main.dtype.kind not in "iu":
        return math.prod(main.shape[:-1])
    return np.count_nonzero(main != getattr(config_of(trainer.model), "pad_token_id", None))


# A data set that can be read again.


def _from_data_set(trainer: Trainer, loader: DataLoader, count: int | None, tokens: int) -> Draw:
    """Draw `count` samples, or else `tokens` tokens, and hold out a few other samples."""
    # Unlike train_dataset, the loader's has lost the columns that the model does not take.
    data = getattr(loader, "dataset", None)
    if not has_length(data):
        data = trainer.train_dataset
    if data is None:
        raise ASPError("Calibration draws on train_dataset, and this Trainer has none.")
    most_held_out = _MOST_HELD_OUT_BATCHES * trainer.args.per_device_train_batch_size

    if count:
        samples = shuffled(data, count, trainer.args.seed)
        chosen = list(islice(samples, count))
        others = islice(_without_copies_of(chosen, islice(samples, _MOST_SEARCHED)), most_held_out)
        held_out = _collated(trainer, others, _HELD_OUT_TOKENS)
        return Draw(held_out, _collated(trainer, chosen, math.inf))

    # The scripts' data set has one entry for each sample of the run, whether that is too few or many epochs.
    data = getattr(data, "one_epoch", data)
    samples = shuffled(data, 0, trainer.args.seed)
    if has_length(data):
        # Hold out no more than a tenth of a small data set.
        most_held_out = min(most_held_out, math.ceil((len(data) - 1) / 10))
    first = list(islice(samples, most_held_out))
    held_out = _collated(trainer, first, _HELD_OUT_TOKENS)
    calibration = _collated(trainer, _without_copies_of(first, samples), tokens)
    # If all samples are alike, nothing else is left to calibrate on.
    return Draw(held_out, calibration or held_out)


def shuffled(data: Dataset, count: int, seed: int) -> Iterator[object]:
    """Yield `count` random samples, then the others in a random order. A stream keeps its own order."""
    if isinstance(data, IterableDataset) or not has_length(data):
        return iter(data)
    generator = np.random.default_rng(seed)
    size = len(data)
    first = generator.choice(size, min(count, size), replace=False)
    others = generator.choice(size, min(_MOST_SAMPLES, size), replace=False)
    return (data[int(index)] for index in chain(first, others[~np.isin(others, first)]))


def _without_copies_of(taken: list[object], samples: Iterable[object]) -> Iterator[object]:
    seen = {pickle.dumps(as_arrays(sample)) for sample in taken}
    return (sample for sample in samples if pickle.dumps(as_arrays(sample)) not in seen)


def _collated(trainer: Trainer, samples: Iterable[object], tokens: float) -> list[object]:
    """Return batches of `samples`, until they have `tokens` tokens."""
    loader = trainer.callback_handler.train_dataloader
    collate = getattr(loader, "collate_fn", trainer.data_collator) or default_collate_fn
    samples = iter(samples)
    batches = []
    while tokens > 0:
        rows = list(islice(samples, trainer.args.per_device_train_batch_size))
        if not rows:
            break
        # A collator may change its samples, and the last ones are collated twice.
        batch = as_arrays(collate(copy.deepcopy(rows)))
        found = _tokens_in(trainer, batch)
        if found > tokens:
            batch = as_arrays(collate(rows[: math.ceil(len(rows) * tokens / found)]))
        batches.append(batch)
        tokens -= max(found, 1)
    return batches


# A stream, which may be readable only once.


class _ReadAhead:
    """Goes on the loader of a stream, and keeps a copy of its first batches as they pass.

    If calibration wants them sooner, it reads ahead, and training gets the same batches afterwards.
    """

    asp_is_enough: Callable[[list[object]], bool]
    asp_first: list[object]
    """The copies."""
    asp_ahead: deque[object]
    """The batches that have been read, and that training has yet to get."""
    asp_stream: Iterator[object] | None = None
    asp_wants_more = True

    def __iter__(self) -> Iterator[object]:
        try:
            while self.asp_ahead or self._asp_read():
                yield self.asp_ahead.popleft()
        finally:
            self.asp_stream = None
            self.asp_wants_more = False
            self.asp_ahead.clear()

    def first_batches(self, limit: int | None) -> list[object]:
        """Return the copies, after reading until they are enough, or are as many as `limit`."""
        while self.asp_wants_more and (limit is None or len(self.asp_first) < limit):
            if not self._asp_read():
                break
        return self.asp_first[:limit]

    def _asp_read(self) -> bool:
        """Read one more batch, and return whether there was one."""
        if self.asp_stream is None:
            self.asp_stream = _until_exhausted(super().__iter__())  # type: ignore[misc]
        batch = next(self.asp_stream, None)
        if batch is None:
            return False
        self.asp_ahead.append(batch)
        if self.asp_wants_more:
            self.asp_first.append(copy.deepcopy(as_arrays(batch)))
            self.asp_wants_more = not self.asp_is_enough(self.asp_first)
        return True


def _until_exhausted(batches: Iterator[object]) -> Iterator[object]:
    """Yield each batch. `yield from` would call `__iter__` again, and DistDataLoader is its own iterator."""
    with suppress(StopIteration):
        while True:
            yield next(batches)


def keep_first_batches(trainer: Trainer, loader: DataLoader, sparse: SparseModel) -> None:
    """If the training data is a stream, have its `loader` keep this rank's share of a draw."""
    args = trainer.args
    is_stream = isinstance(trainer.train_dataset, IterableDataset)
    if args.distributed_dataloader:
        is_stream = any(all_gather_objects(is_stream))
    if not is_stream or isinstance(loader, _ReadAhead):
        return
    tokens = calibration_tokens(sparse)

    def is_enough(batches: list[object]) -> bool:
        # One batch is held out.
        used = batches[1:]
        count = sparse.settings.calibration_samples
        if count:
            return args.dataset_world_size * len(used) * args.per_device_train_batch_size >= count
        if sparse.settings.method == "magnitude":
            return True
        return args.dataset_world_size * sum(_tokens_in(trainer, batch) for batch in used) >= tokens

    add_mixin(loader, _ReadAhead)
    loader.asp_is_enough = is_enough
    loader.asp_first = []
    loader.asp_ahead = deque()


def has_read_ahead(loader: DataLoader | None) -> bool:
    """Return whether `loader` holds batches of a stream that a new loader would miss."""
    return isinstance(loader, _ReadAhead) and bool(loader.asp_ahead)


def _from_stream(trainer: Trainer, loader: _ReadAhead, count: int | None, tokens: int) -> Draw:
    """Take the first batches in the order of the stream, which deals them out to the ranks in turn."""
    own = loader.first_batches(limit=None if count or tokens else 1)
    by_rank = dict(all_gather_objects((trainer.args.dataset_rank, own)))
    turns = zip_longest(*(by_rank[rank] for rank in sorted(by_rank)))
    batches = [batch for batch in chain(*turns) if batch is not None]
    if count:
        used = math.ceil(count / trainer.args.per_device_train_batch_size)
        return Draw(batches[used : used + 1], batches[:used])
    # The first batch is held out. Calibration ends with the one that reaches `tokens`.
    others = batches[1:]
    if tokens and not others:
        return Draw([], batches)
    totals = np.cumsum([_tokens_in(trainer, batch) for batch in others])
    return Draw(batches[:1], others[: np.searchsorted(totals, tokens) + 1])
