"""The Hessian `X.T @ X` of each layer's inputs, summed batch by batch."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING

import paddle
from paddle import Tensor, nn

from ...errors import ASPError
from ...masks.weights import is_finite
from ...parallel.sharing import summed
from ...runtime.layers import hooked
from ...runtime.outputs import first_input
from ...runtime.ranks import all_gather_objects
from .algebra import as_rows, column_sums, row_weights
from .batches import CalibrationBatch, Inputs
from .tracing import Group

if TYPE_CHECKING:
    from ..methods.base import Method

# A row is long if its squared length is over this many times the median.
_LONG_ROW = 2
# More or lower bands would save a little more arithmetic, in products that run more slowly.
_MOST_BANDS = 8
_LOWEST_BAND = 192


class HessianAccumulator:
    """Sums the Hessian that `method` needs for each group, from the inputs of the group's first layer."""

    def __init__(self, method: Method, groups: list[Group]) -> None:
        self._method = method
        self._groups = {group[0].layer: group for group in groups}
        self._sums: dict[str, list[Tensor]] = {}

    def watching(self, batch: CalibrationBatch) -> AbstractContextManager[None]:
        """Add the inputs that the layers get inside, where the model or a block runs on `batch`."""
        return hooked(list(self._groups), partial(self._add, batch))

    def take(self) -> Iterator[tuple[Group, Tensor]]:
        """Yield each group that has run, with the Hessian of all ranks, which is freed after use."""
        shapes = {name: [part.shape for part in parts] for name, parts in self._sums.items()}
        # An expert may have had tokens on some ranks only.
        shapes = dict(ChainMap(*all_gather_objects(shapes)))
        for name in sorted(shapes):
            if name not in self._sums:
                self._sums[name] = [paddle.zeros(shape, "float32") for shape in shapes[name]]
            if not all(is_finite(summed(part)) for part in self._sums[name]):
                raise ASPError(f"Calibration gave NaN or infinite inputs to {name}. Its block is unchanged.")
        for group in self._groups.values():
            if group[0].name in self._sums:
                yield group, _symmetric(self._sums.pop(group[0].name))

    def _add(
        self,
        batch: CalibrationBatch,
        layer: nn.Layer,
        args: tuple[object, ...],
        kwargs: Inputs,
        _output: object,
    ) -> None:
        inputs = first_input(args, kwargs)
        # An expert may be called on no token.
        if 0 in inputs.shape:
            return
        with paddle.amp.auto_cast(False):
            rows = as_rows(self._method.context.split.full_input(layer, inputs))
            real = batch.real_rows(len(rows))
            if real is not None:
                rows = rows[real.flatten() > 0]
            if self._method.limits_long_rows:
                rows = rows * row_weights(rows, limit=_LONG_ROW).sqrt()
            parts = [column_sums(rows.square())] if self._method.diagonal_hessian else _upper_bands(rows)
            totals = self._sums.setdefault(self._groups[layer][0].name, parts)
            if totals is not parts:
                for total, part in zip(totals, parts, strict=True):
                    total.add_(part)


def _upper_bands(rows: Tensor) -> list[Tensor]:
    """Return `rows.T @ rows` in bands that each start at the diagonal. The rest would only repeat them."""
    inputs = rows.shape[1]
    height = max(math.ceil(inputs / _MOST_BANDS), _LOWEST_BAND)
    return [
        rows[:, at : at + height].matmul(rows[:, at:], transpose_x=True) for at in range(0, inputs, height)
    ]


def _symmetric(bands: list[Tensor]) -> Tensor:
    """Return the matrix that has these `_upper_bands`."""
    matrix = bands.pop()
    while bands:
        band = bands.pop()
        matrix = paddle.concat([band, paddle.concat([band[:, len(band) :].T, matrix], 1)])
    return matrix
