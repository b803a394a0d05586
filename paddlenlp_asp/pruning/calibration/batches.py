"""Calibration data in whatever form it is given, as calls of the model."""

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ...errors import ASPError
from ...metadata import config_of

_LABELS = ("label", "labels", "label_ids", "start_positions", "end_positions", "next_sentence_label")
_FEATURE_ROWS = 64


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    real: paddle.Tensor | None
    """For each token, flattened: 0.0 for padding, else 1.0."""

    @property
    def is_padding(self) -> bool:
        return self.real is not None and not self.real.sum() > 0

    def real_rows(self, count: int) -> paddle.Tensor | None:
        """As a column for `count` rows. None if they are no tokens, as in a pooler."""
        return self.real.unsqueeze(1) if self.real is not None and self.real.shape[0] == count else None


def read_batches(model: nn.Layer, calibration: Any) -> list[Batch]:
    if isinstance(calibration, (np.ndarray, paddle.Tensor)):
        rows = _tensor(calibration)
        rows = rows.unsqueeze(0) if rows.ndim < 2 else rows
        size = _FEATURE_ROWS if rows.ndim == 2 and rows.is_floating_point() else 1
        calibration = [rows[start : start + size] for start in range(0, rows.shape[0], size)]
    elif isinstance(calibration, (Mapping, str)):
        calibration = [calibration]
    elif isinstance(calibration, paddle.io.Dataset) and not isinstance(
        calibration, paddle.io.IterableDataset
    ):
        calibration = [calibration[index] for index in range(len(calibration))]
    if not isinstance(calibration, Iterable):
        raise ASPError(f"calibration takes batches of the model's inputs, not {type(calibration).__name__}.")
    batches = (_batch(model, inputs) for inputs in calibration)
    if found := [one for one in batches if not one.is_padding]:
        return found
    raise ASPError("The calibration data is empty, or all padding.")


def split_batches(batches: list[Batch], wanted: int) -> list[Batch]:
    """The same samples in about `wanted` batches, if there are fewer."""
    if (parts := math.ceil(wanted / len(batches))) == 1:
        return batches
    return [piece for batch in batches for piece in _pieces(batch, parts) if not piece.is_padding]


def _pieces(batch: Batch, parts: int) -> Iterator[Batch]:
    rows = next(one for one in (*batch.args, *batch.kwargs.values()) if isinstance(one, paddle.Tensor)).shape[
        0
    ]
    size = math.ceil(rows / parts)

    def cut(value: Any, start: int) -> Any:
        by_sample = isinstance(value, paddle.Tensor) and value.shape[:1] == [rows]
        return value[start : start + size].contiguous() if by_sample else value

    for start in range(0, rows, size):
        yield Batch(
            tuple(cut(one, start) for one in batch.args),
            {name: cut(one, start) for name, one in batch.kwargs.items()},
            None if batch.real is None else cut(batch.real.reshape([rows, -1]), start).flatten(),
        )


def _batch(model: nn.Layer, inputs: Any) -> Batch:
    parameters = [one for one in inspect.signature(model.forward).parameters.values() if one.name != "self"]
    if isinstance(inputs, Mapping):
        required = [one.name for one in parameters if one.default is one.empty]
        given = {name: one for name, one in inputs.items() if name not in _LABELS or name in required}
        args, kwargs = [], {name: _tensor(one) for name, one in given.items()}
    else:
        several = isinstance(inputs, (list, tuple)) and all(
            hasattr(one, "shape") and one.shape for one in inputs[:1]
        )
        args, kwargs = [_tensor(one) for one in (inputs if several else [inputs])], {}
        if not any(one.kind is one.VAR_POSITIONAL for one in parameters):
            # A loader's (features, label).
            args = args[: len(parameters)]
    first = kwargs.get("input_ids", next(iter([*args, *kwargs.values()]), None))
    if not isinstance(first, paddle.Tensor) or 0 in first.shape:
        raise ASPError("Each calibration batch must hold the model's inputs. Tokenize text first.")
    if first.ndim == 1:
        args, kwargs = (
            [_as_batch(one) for one in args],
            {name: _as_batch(one) for name, one in kwargs.items()},
        )
    if model.parameters()[0].dtype == paddle.float64:
        args, kwargs = [_doubled(one) for one in args], {name: _doubled(one) for name, one in kwargs.items()}
    named = dict(zip((one.name for one in parameters), args, strict=False)) | kwargs
    return Batch(tuple(args), kwargs, _real_tokens(named, config_of(model)))


def _tensor(value: Any) -> Any:
    """On the current device. What is no array of numbers stays as it is."""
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


def _doubled(value: Any) -> Any:
    return (
        value.astype("float64") if isinstance(value, paddle.Tensor) and value.is_floating_point() else value
    )


def _as_batch(value: Any) -> Any:
    return value.unsqueeze(0) if isinstance(value, paddle.Tensor) else value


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
