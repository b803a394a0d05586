"""Calibration data in whatever form it is given, as calls of the model."""

import math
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
from ...patches.outputs import forward_parameters, inputs_by_name

_LABELS = ("label", "labels", "label_ids", "start_positions", "end_positions", "next_sentence_label")
_FEATURE_ROWS = 64


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    real: paddle.Tensor | None
    """A flat tensor with 0.0 for each token that is padding, and 1.0 for each other."""

    @property
    def is_padding(self) -> bool:
        return self.real is not None and not self.real.sum() > 0

    def real_rows(self, count: int) -> paddle.Tensor | None:
        """Return `real` as a column for `count` rows, or None if the rows are not tokens, as in a pooler."""
        return self.real.unsqueeze(1) if self.real is not None and self.real.shape[0] == count else None


def read_batches(model: nn.Layer, calibration: Any) -> list[Batch]:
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


def split_batches(batches: list[Batch], wanted: int) -> list[Batch]:
    """Return the same samples in about `wanted` batches, if there are fewer batches than that."""
    if (count := math.ceil(wanted / len(batches))) == 1:
        return batches
    return [small for batch in batches for small in _split(batch, count) if not small.is_padding]


def _split(batch: Batch, count: int) -> Iterator[Batch]:
    inputs = (*batch.args, *batch.kwargs.values())
    rows = next(value.shape[0] for value in inputs if isinstance(value, paddle.Tensor))
    size = math.ceil(rows / count)

    def cut(start: int, tensor: paddle.Tensor) -> paddle.Tensor:
        return tensor[start : start + size].contiguous() if tensor.shape[:1] == [rows] else tensor

    for start in range(0, rows, size):
        real = None if batch.real is None else cut(start, batch.real.reshape([rows, -1])).flatten()
        yield Batch(*_map_tensors(partial(cut, start), batch.args, batch.kwargs), real)


def _map_tensors(change: Callable[[paddle.Tensor], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    def changed(value: Any) -> Any:
        return change(value) if isinstance(value, paddle.Tensor) else value

    return tuple(map(changed, args)), {name: changed(value) for name, value in kwargs.items()}


def _batch(model: nn.Layer, inputs: Any) -> Batch:
    parameters = forward_parameters(model)
    if isinstance(inputs, Mapping):
        required = [param.name for param in parameters if param.default is param.empty]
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
    if model.parameters()[0].dtype == paddle.float64:
        args, kwargs = _map_tensors(_in_float64, args, kwargs)
    return Batch(tuple(args), kwargs, _real_tokens(inputs_by_name(model, args, kwargs), config_of(model)))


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


def _in_float64(tensor: paddle.Tensor) -> paddle.Tensor:
    return tensor.astype("float64") if tensor.is_floating_point() else tensor


def _real_tokens(inputs: dict[str, Any], config: Any) -> paddle.Tensor | None:
    mask, ids = inputs.get("attention_mask"), inputs.get("input_ids")
    if isinstance(mask, paddle.Tensor) and mask.ndim >= 2:
        values = mask.astype("float32")
        if isinstance(ids, paddle.Tensor) and ids.shape == mask.shape:
            return (values > 0).astype("float32").flatten()
        # A float mask of more dimensions is added to the scores, so 0 means "attend".
        additive = mask.is_floating_point() and mask.ndim > 2 and values.max() <= 0
        attended = (values >= 0 if additive else values > 0).reshape([mask.shape[0], -1, mask.shape[-1]])
        return attended.any(1).astype("float32").flatten()
    padding = getattr(config, "pad_token_id", None)
    if isinstance(ids, paddle.Tensor) and isinstance(padding, int):
        return (ids != padding).astype("float32").flatten()
    return None
