"""From calibration data, in whatever form it is given, to calls of the model that hold no padding.

A layer's rows cannot be matched to tokens in general: a model may put the sequence first, have a decoder of
another length, or route its tokens to experts. Without padding, every row is real, whatever its order.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.io import Dataset, IterableDataset

from ...errors import ASPError
from ...masks.arrays import is_tensor, to_host
from ...metadata import config_of
from ...runtime.outputs import first_input, forward_parameters, inputs_by_name, real_tokens, text_reader
from ...runtime.tensors import size_of

BATCH_TOKENS = 1024
_LABELS = (
    "label",
    "labels",
    "label_ids",
    "start_positions",
    "end_positions",
    "next_sentence_label",
    # These count through a whole batch, so they would point past the end of a smaller one.
    "masked_positions",
)
_DECODER = "decoder_"
# The rows in each batch that is cut from one matrix of features.
_FEATURE_ROWS = 64
# The axes of a sample's input that run over its tokens, if they are others than the first.
_TOKEN_AXES = {"attention_mask": [-1, -2], "position_ids": [-1]}

Inputs = dict[str, Any]
"""A model's inputs by name: arrays or tensors, and settings such as `use_cache`."""


@dataclass(frozen=True)
class CalibrationBatch:
    """The arguments of one call of the model."""

    args: tuple[object, ...]
    kwargs: Inputs
    real: Tensor | None = None
    """For each sample and token, 0.0 if it is padding and 1.0 if not. None if the batch has no padding."""
    is_varied: bool = False
    """Whether a method has made it up from the user's data."""

    @property
    def has_real_tokens(self) -> bool:
        return self.real is None or bool(self.real.sum() > 0)

    @property
    def tokens(self) -> int:
        """The number of real tokens, for a model that reads ids."""
        if self.real is None:
            return size_of(self.main_input)
        return int(self.real.sum())

    @property
    def main_input(self) -> Any:
        """The token ids, or else the first input. Of a pair of query and passage, those of the first."""
        first = self.kwargs.get("input_ids", first_input(self.args, self.kwargs))
        return CalibrationBatch((), first).main_input if isinstance(first, dict) else first

    def reader_in(self, model: nn.Layer) -> nn.Layer:
        """Return the layer to call. One text goes straight to the encoder of a model that takes pairs."""
        return text_reader(model) if "input_ids" in self.kwargs else model

    def real_rows(self, count: int) -> Tensor | None:
        """Return `real` as a column for `count` rows, or None if the rows are not tokens, as in a pooler."""
        if self.real is None or size_of(self.real) != count:
            return None
        return self.real.reshape([-1, 1])

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> "CalibrationBatch":
        """Return the batch with `change` applied to each of its tensors, `real` included."""

        def apply(value: object) -> object:
            return change(value) if is_tensor(value) else value

        kwargs = {name: apply(value) for name, value in self.kwargs.items()}
        return CalibrationBatch(tuple(map(apply, self.args)), kwargs, apply(self.real))


def read_batches(model: nn.Layer, calibration: object) -> list[CalibrationBatch]:
    """Return the batches in an iterable, a data set, one dict of inputs, or one array of samples."""
    if isinstance(calibration, (np.ndarray, Tensor)):
        rows = paddle.atleast_2d(_as_input(calibration))
        is_features = rows.ndim == 2 and rows.is_floating_point()
        size = _FEATURE_ROWS if is_features else 1
        calibration = [rows[start : start + size] for start in range(0, len(rows), size)]
    elif isinstance(calibration, (Mapping, str)):
        calibration = [calibration]
    elif isinstance(calibration, Dataset) and not isinstance(calibration, IterableDataset):
        calibration = [calibration[index] for index in range(len(calibration))]
    if not isinstance(calibration, Iterable):
        raise ASPError(f"calibration takes batches of the model's inputs, not {type(calibration).__name__}.")
    batches = [_read_batch(model, inputs) for inputs in calibration]
    batches = [batch for batch in batches if batch.has_real_tokens]
    if not batches:
        raise ASPError("The calibration data is empty, or all padding.")
    return batches


def _read_batch(model: nn.Layer, inputs: object) -> CalibrationBatch:
    """Return a dict, a tuple or one array of inputs as tensors, without the labels."""
    parameters = forward_parameters(model)
    args: tuple[object, ...] = ()
    kwargs = {}
    if isinstance(inputs, Mapping):
        required = [param.name for param in parameters if param.default is param.empty]
        if _has_decoder(model):
            # An encoder-decoder model makes its decoder's input from the labels.
            required.append("labels")
        kwargs = {name: _as_input(inputs[name]) for name in inputs if name not in _LABELS or name in required}
    elif isinstance(inputs, (list, tuple)) and inputs and getattr(inputs[0], "shape", ()):
        # A list of arrays holds several arguments. A list of numbers, or of lists, is one argument.
        args = tuple(map(_as_input, inputs))
        if not any(param.kind is param.VAR_POSITIONAL for param in parameters):
            # A loader may give (features, label).
            args = args[: len(parameters)]
    else:
        args = (_as_input(inputs),)

    batch = CalibrationBatch(args, kwargs)
    first = batch.main_input
    if not is_tensor(first) or 0 in first.shape:
        raise ASPError("Each calibration batch must hold the model's inputs. Tokenize text first.")
    if first.ndim == 1:
        batch = batch.map_tensors(lambda tensor: tensor.unsqueeze(0))
    real = real_tokens(inputs_by_name(model, batch.args, batch.kwargs), _pad_id(model))
    if real is None or real.all():
        return batch
    return replace(batch, real=real.astype("float32"))


def _as_input(value: object) -> Any:
    """Return an array of numbers as a tensor on the current device, and any other value as it is."""
    if isinstance(value, Tensor):
        return value.detach().to(paddle.get_device())
    if isinstance(value, Mapping):
        return {name: _as_input(item) for name, item in value.items()}
    if not isinstance(value, (np.ndarray, list, tuple)):
        return value
    try:
        array = np.asarray(value)
    except ValueError:
        raise ASPError("The rows of a calibration batch differ in length: pad them.") from None
    if array.dtype.kind not in "fiub":
        return value
    if array.dtype == np.float64:
        array = array.astype(paddle.get_default_dtype())
    return paddle.to_tensor(array)


def without_padding(model: nn.Layer, batches: list[CalibrationBatch], fewest: int) -> list[CalibrationBatch]:
    """Return the samples without padding, in `fewest` batches or more, or none if they are not token rows.

    A batch holds samples of one length. The result does not depend on how they were ordered or batched.
    """
    by_shape: dict[str, list[Inputs]] = defaultdict(list)
    tokens = 0
    for batch in batches:
        samples = _unpadded_samples(model, batch)
        if samples is None:
            return []
        for sample in samples:
            shapes = {name: getattr(value, "shape", value) for name, value in sample.items()}
            by_shape[repr(sorted(shapes.items()))].append(sample)
            tokens += sample_length(sample)

    regrouped = []
    for _, samples in sorted(by_shape.items()):
        samples.sort(key=_contents)
        size = max(min(BATCH_TOKENS, tokens // fewest) // sample_length(samples[0]), 1)
        regrouped += [_stacked(samples[start : start + size]) for start in range(0, len(samples), size)]
    return regrouped


def sample_length(inputs: Inputs) -> int:
    """Return the number of tokens in an unpadded sample, or in each sample of an unpadded batch."""
    name = "attention_mask" if inputs.get("input_ids") is None else "input_ids"
    return inputs[name].shape[-1]


def _unpadded_samples(model: nn.Layer, batch: CalibrationBatch) -> list[Inputs] | None:
    """Return each row as NumPy inputs without padding, or None if the inputs are not rows of tokens."""
    inputs = inputs_by_name(model, batch.args, batch.kwargs)
    real = to_host(real_tokens(inputs, _pad_id(model)))
    if real is None or real.ndim != 2 or len(inputs) != len(batch.args) + len(batch.kwargs):
        return None
    arrays = {name: to_host(value) for name, value in inputs.items() if is_tensor(value)}
    if any(array.shape[:1] != real.shape[:1] for array in arrays.values()):
        return None
    real_in_decoder = real
    if _has_decoder(model):
        real_in_decoder = to_host(real_tokens(inputs, _pad_id(model), _DECODER))
    if real_in_decoder is None:
        # Nothing shows the decoder's padding, and one flag for each row trims nothing.
        real_in_decoder = np.ones([len(real), 1], bool)

    samples = []
    for row in np.flatnonzero(real.any(1) & real_in_decoder.any(1)):
        sample = dict(inputs)
        for name, array in arrays.items():
            flags = real_in_decoder if name.startswith((_DECODER, "labels")) else real
            sample[name] = _trimmed(name, array[row], flags[row])
        samples.append(sample)
    return samples


def _trimmed(name: str, values: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Keep the `real` tokens in the input `name` of one sample."""
    axes = _TOKEN_AXES.get(name.removeprefix(_DECODER), [0])
    for axis in axes[: values.ndim]:
        if values.shape[axis] == len(real):
            values = values.compress(real, axis)
    return values


def _contents(sample: Inputs) -> list[bytes]:
    """Return a key that puts samples in the same order, whichever order they came in."""
    return [value.tobytes() for _, value in sorted(sample.items()) if isinstance(value, np.ndarray)]


def _stacked(samples: list[Inputs]) -> CalibrationBatch:
    """Put samples of one shape into a batch."""
    inputs = dict(samples[0])
    for name, value in inputs.items():
        if isinstance(value, np.ndarray):
            inputs[name] = paddle.to_tensor(np.stack([sample[name] for sample in samples]))
    return CalibrationBatch((), inputs)


def split_batches(batches: list[CalibrationBatch], fewest: int) -> list[CalibrationBatch]:
    """Return the same samples in about `fewest` batches or more, and each padded sample by itself.

    This is for a model that cannot run without padding. The rows of one sample are in the order of its
    tokens, whether or not the model puts the batch first.
    """
    if any(isinstance(value, dict) for value in batches[0].kwargs.values()):
        # The two sides of a nested batch need not have a row each for a sample.
        return batches
    parts = math.ceil(fewest / len(batches))
    smaller = []
    for batch in batches:
        tensors = list(filter(is_tensor, (*batch.args, *batch.kwargs.values())))
        rows = len(tensors[0])
        if any(tensor.ndim == 1 and len(tensor) != rows and tensor.is_integer() for tensor in tensors):
            # A list of positions, such as BERT's masked_positions, counts through the entire batch.
            size = rows
        elif batch.real is None:
            size = math.ceil(rows / parts)
        else:
            size = 1
        smaller += [batch.map_tensors(partial(_cut, rows, start, size)) for start in range(0, rows, size)]
    return [batch for batch in smaller if batch.has_real_tokens]


def _cut(rows: int, start: int, size: int, tensor: Tensor) -> Tensor:
    """Return `size` rows from `start`, or all of a tensor that has no row for each of the batch's `rows`."""
    if tensor.shape[:1] != [rows]:
        return tensor
    return tensor[start : start + size].contiguous()


def _pad_id(model: nn.Layer) -> int | None:
    return getattr(config_of(model), "pad_token_id", None)


def _has_decoder(model: nn.Layer) -> bool:
    return any(param.name == "decoder_input_ids" for param in forward_parameters(model))
