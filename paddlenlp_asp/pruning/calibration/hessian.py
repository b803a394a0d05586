"""The Hessian `X.T @ X` of each layer's inputs, summed batch by batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import nn

from ...errors import ASPError
from ...masks.arrays import Array
from ...masks.weights import is_finite
from ...runtime.layers import hooked
from ...runtime.outputs import first_input
from .algebra import as_array, row_weights
from .batches import CalibrationBatch
from .context import CalibrationContext
from .tracing import Group

# As a multiple of the median squared length.
_LONG_ROW = 2


class HessianAccumulator:
    """Sums one Hessian for each group of layers. With `diagonal`, it sums only the diagonals."""

    def __init__(
        self, context: CalibrationContext, groups: list[Group], diagonal: bool, limits_long_rows: bool
    ) -> None:
        self.groups = groups
        self._context = context
        self._diagonal, self._limits_long_rows = diagonal, limits_long_rows
        self._leaders = {id(group[0].layer): group[0] for group in groups}
        self._sums: dict[str, Array] = {}

    @contextmanager
    def watching(self, batch: CalibrationBatch) -> Iterator[None]:
        def add(layer: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
            leader = self._leaders[id(layer)]
            # An expert may be called on no token.
            if 0 in first_input(args, kwargs).shape:
                return
            with paddle.no_grad(), paddle.amp.auto_cast(False):
                inputs = self._context.split.full_input(layer, first_input(args, kwargs))
                rows = as_array(real_rows(inputs, batch))
                if self._limits_long_rows:
                    rows = rows * row_weights(rows, limit=_LONG_ROW) ** 0.5
                term = (rows * rows).sum(0) if self._diagonal else rows.T @ rows
                term += self._sums.get(leader.name, 0)
                self._sums[leader.name] = term

        with hooked([leader.layer for leader in self._leaders.values()], add):
            yield

    def take(self) -> Iterator[tuple[Group, Array]]:
        """Yield each group that has run together with its Hessian, which is freed after use."""
        for name, hessian in self._sums.items():
            if not is_finite(hessian):
                raise ASPError(f"Calibration gave NaN or infinite inputs to {name}. Its block is unchanged.")
        for group in self.groups:
            if group[0].name in self._sums:
                yield group, self._sums.pop(group[0].name)


def real_rows(values: paddle.Tensor, batch: CalibrationBatch) -> paddle.Tensor:
    """Return one row for each token that is not padding."""
    rows = values.detach().reshape([-1, values.shape[-1]])
    real = batch.real_rows(rows.shape[0])
    return rows if real is None else paddle.gather(rows, paddle.nonzero(real.flatten()).flatten())
