"""The Hessian `X.T @ X` of each layer's inputs, summed batch by batch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING

import paddle
from paddle import nn

from ...errors import ASPError
from ...masks.arrays import Array
from ...masks.weights import is_finite
from ...runtime.layers import hooked
from ...runtime.outputs import first_input
from .algebra import as_rows, row_weights
from .batches import CalibrationBatch, Inputs
from .tracing import Group

if TYPE_CHECKING:
    from ..methods.base import Method

# A row is long if its squared length is over this many times the median.
_LONG_ROW = 2


class HessianAccumulator:
    """Sums the Hessian that `method` needs for each group, from the inputs of the group's first layer."""

    def __init__(self, method: Method, groups: list[Group]) -> None:
        self._method = method
        self._groups = {group[0].layer: group for group in groups}
        self._sums: dict[str, Array] = {}

    def watching(self, batch: CalibrationBatch) -> AbstractContextManager[None]:
        """Add the inputs that the layers get inside, where the model or a block runs on `batch`."""
        return hooked(list(self._groups), partial(self._add, batch))

    def take(self) -> Iterator[tuple[Group, Array]]:
        """Yield each group that has run together with its Hessian, which is freed after use."""
        for name, hessian in self._sums.items():
            if not is_finite(hessian):
                raise ASPError(f"Calibration gave NaN or infinite inputs to {name}. Its block is unchanged.")
        for group in self._groups.values():
            if group[0].name in self._sums:
                yield group, self._sums.pop(group[0].name)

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
                rows = rows * row_weights(rows, limit=_LONG_ROW) ** 0.5
            hessian = (rows * rows).sum(0) if self._method.diagonal_hessian else rows.T @ rows
            name = self._groups[layer][0].name
            hessian += self._sums.get(name, 0)
            self._sums[name] = hessian
