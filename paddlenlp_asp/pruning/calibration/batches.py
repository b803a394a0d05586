"""Calibration data in whatever form it is given, as calls of the model."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.io import Dataset, IterableDataset

from ...errors import ASPError
from ...metadata import config_of
from ...runtime.outputs import forward_parameters, inputs_by_name, real_tokens
from .padding import Inputs, unpadded_samples

_LABELS = ("label", "labels", "label_ids", "start_positions", "end_positions", "next_sentence_label")
_FEATURE_ROWS = 64
BATCH_TOKENS = 1024


@dataclass(frozen=True)
class CalibrationBatch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    real: paddle.Tensor | None
    """A flat tensor with 0.0 for each token that is padding, and 1.0 for each other. None if none is."""
    is_varied: bool = False
    """Whether a method has made it up from the user's data."""

    @property
    def is_padding(self) -> bool:
        return self.real is not None and not self.real.sum() > 0

    def length(self) -> int:
        """Return the number of tokens in each sample of a batch that `without_padding` has made."""
        return _length(self.kwargs)

    def real_rows(self, count: int) -> paddle.Tensor | None:
        """Return `real` as a column for `count` rows, or None if the rows are not tokens, as in a pooler."""
        return self.real.unsqueeze(1) if self.real is not None and self.real.shape[0] == count else None


def read_batches(model: nn.Layer, calibration: Any) -> list[CalibrationBatch]:
    if isinstance(calibration, (np.ndarray, paddle.Tensor)):
        rows = _tensor(calibration)
        rows = rows.unsqueeze(0) if rows.ndim < 2 else rows
        size = _FEATURE_ROWS if rows.ndim == 2 and rows.is_floating_point() else 1
        calibration = [rows[start : start + size] for start in range(0, rows.shape[0], size)]
    elif isinstance(calibration, (Mapping, str)):
        calibration = [calibration]
    elif isinstance(calibration, Dataset) and not isinstance(calibration, IterableDataset):
        calibration = [calibration[index] for index in range(len(calibration))]
    if not isinstance(calibration, Iterable):
        raise ASPError(f"calibration takes batches of the model's inputs, not {type(calibration).__name__}.")
    batches = (_batch(model, inputs) for inputs in calibration)
    if found := [batch for batch in batches if not batch.is_padding]:
        return found
    raise ASPError("The calibration data is empty, or all padding.")


def without_padding(
    model: nn.Layer, batches: list[CalibrationBatch], fewest: int
) -> list[CalibrationBatch] | None:
    """Return the samples without padding, in `fewest` batches or more. None if they are not rows of tokens.

    A batch holds samples of one length. The result does not depend on how they were ordered or batched.
    """
    by_shape: dict[str, list[Inputs]] = defaultdict(list)
    for batch in batches:
        inputs = inputs_by_name(model, batch.args, batch.kwargs)
        samples = unpadded_samples(inputs, _pad_id(model), _has_decoder(model))
        if samples is None or len(inputs) != len(batch.args) + len(batch.kwargs):
            return None
        for sample in samples:
            shapes = {name: getattr(value, "shape", value) for name, value in sample.items()}
            by_shape[repr(sorted(shapes.items()))].append(sample)
    tokens = sum(_length(samples[0]) * len(samples) for samples in by_shape.values())
    regrouped = []
    for _, samples in sorted(by_shape.items()):
        samples.sort(key=lambda sample: [array.tobytes() for _, array in sorted(_arrays(sample).items())])
        size = max(min(BATCH_TOKENS, tokens // fewest) // _length(samples[0]), 1)
        regrouped += [_stacked(samples[start : start + size]) for start in range(0, len(samples), size)]
    return regrouped


def _arrays(sample: Inputs) -> dict[str, np.ndarray]:
    return {name: value for name, value in sample.items() if isinstance(value, np.ndarray)}


def _length(sample: Inputs) -> int:
    return sample["attention_mask" if sample.get("input_ids") is None else "input_ids"].shape[-1]


def _stacked(samples: list[Inputs]) -> CalibrationBatch:
    arrays = {name: np.stack([sample[name] for sample in samples]) for name in _arrays(samples[0])}
    return CalibrationBatch(
        (), samples[0] | {name: paddle.to_tensor(array) for name, array in arrays.items()}, None
    )


def split_batches(batches: list[CalibrationBatch], fewest: int) -> list[CalibrationBatch]:
    """Return the same samples in about `fewest` batches or more, and each padded sample by itself.

    The rows of one sample are in the order of its tokens, whether or not a model puts the batch first.
    """
    count = math.ceil(fewest / len(batches))
    smaller = (_split(batch, count if batch.real is None else batch.real.shape[0]) for batch in batches)
    return [small for parts in smaller for small in parts if not small.is_padding]


def _split(batch: CalibrationBatch, count: int) -> Iterator[CalibrationBatch]:
    tensors = [value for value in (*batch.args, *batch.kwargs.values()) if isinstance(value, paddle.Tensor)]
    rows = tensors[0].shape[0]
    # A list of positions, such as BERT's masked_positions, counts through the entire batch.
    if any(tensor.ndim == 1 and tensor.shape[0] != rows and tensor.is_integer() for tensor in tensors):
        count = 1
    size = math.ceil(rows / count)

    def cut(start: int, tensor: paddle.Tensor) -> paddle.Tensor:
        return tensor[start : start + size].contiguous() if tensor.shape[:1] == [rows] else tensor

    for start in range(0, rows, size):
        real = None if batch.real is None else cut(start, batch.real.reshape([rows, -1])).flatten()
        yield CalibrationBatch(*_map_tensors(partial(cut, start), batch.args, batch.kwargs), real)


def _map_tensors(change: Callable[[paddle.Tensor], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    def changed(value: Any) -> Any:
        return change(value) if isinstance(value, paddle.Tensor) else value

    return tuple(map(changed, args)), {name: changed(value) for name, value in kwargs.items()}


def _batch(model: nn.Layer, inputs: Any) -> CalibrationBatch:
    parameters = forward_parameters(model)
    if isinstance(inputs, Mapping):
        required = [param.name for param in parameters if param.default is param.empty]
        # An encoder-decoder model makes its decoder's input from the labels.
        required += ["labels"] if _has_decoder(model) else []
        given = {name: value for name, value in inputs.items() if name not in _LABELS or name in required}
        args, kwargs = [], {name: _tensor(value) for name, value in given.items()}
    else:
        several = isinstance(inputs, (list, tuple)) and all(getattr(item, "shape", ()) for item in inputs[:1])
        args, kwargs = [_tensor(value) for value in (inputs if several else [inputs])], {}
        if not any(param.kind is param.VAR_POSITIONAL for param in parameters):
            # A loader may give (features, label).
            args = args[: len(parameters)]
    first = kwargs.get("input_ids", next(iter([*args, *kwargs.values()]), None))
    if not isinstance(first, paddle.Tensor) or 0 in first.shape:
        raise ASPError("Each calibration batch must hold the model's inputs. Tokenize text first.")
    if first.ndim == 1:
        args, kwargs = _map_tensors(lambda tensor: tensor.unsqueeze(0), args, kwargs)
    real = real_tokens(inputs_by_name(model, args, kwargs), _pad_id(model))
    flags = None if real is None or real.all() else real.astype("float32").flatten()
    return CalibrationBatch(tuple(args), kwargs, flags)


def _pad_id(model: nn.Layer) -> int | None:
    return getattr(config_of(model), "pad_token_id", None)


def _has_decoder(model: nn.Layer) -> bool:
    return any(param.name == "decoder_input_ids" for param in forward_parameters(model))


def _tensor(value: Any) -> Any:
    """Return an array of numbers as a tensor on the current device, and any other value as it is."""
    if isinstance(value, paddle.Tensor):
        return value.detach().to(paddle.get_device())
    if not isinstance(value, (np.ndarray, list, tuple)):
        return value
    try:
        array = np.asarray(value)
    except ValueError:
        raise ASPError("The rows of a calibration batch differ in length: pad them.") from None
    if array.dtype.kind not in "fiub":
        return value
    return paddle.to_tensor(array.astype(paddle.get_default_dtype()) if array.dtype == np.float64 else array)
