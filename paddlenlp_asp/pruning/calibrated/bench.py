"""A model set up for calibration, on any layout, and the way from a pruned matrix back into its weights."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import paddle
from paddle import distributed, nn

from ...errors import ASPError
from ...masks.arrays import Array
from ...masks.weights import is_finite
from ...parallel.layout import Layout
from ...upstream.kernels import mend_kernel_switches
from ...upstream.layers import evaluating_with
from ...upstream.patching import replaced
from ...upstream.tensors import as_tensor
from ..held import write_weight
from ..record import config_of
from ..selection import Candidate, Selection
from .algebra import as_array
from .batches import Batch

Precision = Callable[[], AbstractContextManager[Any]]


class Bench:
    """Its layers compute on detached weights, so no optimizer, reducer or sharding hook notices."""

    def __init__(self, selection: Selection, layout: Layout, precision: Precision = nullcontext) -> None:
        self.model = selection.model
        self.split = selection.split
        self.in_use: dict[int, paddle.Tensor] = {}
        """By the id of a parameter, what its layer computes with for now."""
        mend_kernel_switches(config_of(self.model))
        self._layout = layout
        self._precision = precision

    @contextmanager
    def open(self) -> Iterator[None]:
        with evaluating_with(self.model, self._value), paddle.no_grad(), ExitStack() as stack:
            # A layer may reach a parameter by a reference of its own, and must leave no gradient on it.
            for weight in self.model.parameters():
                stack.enter_context(replaced(weight, "stop_gradient", True))
            yield

    @contextmanager
    def holding(self, block: nn.Layer) -> Iterator[None]:
        """Stage 3 would otherwise gather the block's weights at each use."""
        self.in_use = {id(weight): self._value(weight) for weight in block.parameters()}
        try:
            yield
        finally:
            self.in_use = {}

    def call(self, layer: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._precision():
            return layer(*args, **kwargs)

    def run(self, batch: Batch) -> Any:
        try:
            return self.call(self.model, batch.args, batch.kwargs)
        except (TypeError, ValueError, IndexError) as error:
            cause = " ".join(str(error).split())[:300]
            raise ASPError(f"The model cannot run on a calibration batch: {cause}") from error

    def matrix(self, candidate: Candidate) -> Array:
        """The weight of all tensor-parallel ranks, as `[inputs, outputs]`."""
        whole = self.split.joined(self._value(candidate.weight), self.split.split_axis(candidate.weight))
        return as_array(whole.T if candidate.axis else whole)

    def piece(self, candidate: Candidate, matrix: Array) -> paddle.Tensor:
        """This rank's piece of what `matrix` returns, in float32."""
        # Checked here, once, because a check inside a solver's loop makes the host wait for the device.
        if not is_finite(matrix):
            raise ASPError(
                f"Pruning {candidate.name} gave NaN or infinite values, and stopped before writing it."
            )
        whole = as_tensor(matrix.T if candidate.axis else matrix)
        return self.split.own_piece(whole, self.split.split_axis(candidate.weight)).contiguous()

    def commit(self, candidate: Candidate, piece: paddle.Tensor) -> None:
        axis = self.split.split_axis(candidate.weight)
        if distributed.is_initialized() and distributed.get_world_size() > 1:
            # Replicas may have seen other data, and a GPU does not round the same way twice.
            whole = self.split.joined(piece, axis)
            distributed.broadcast(whole, 0)
            piece = self.split.own_piece(whole, axis).contiguous()
        write_weight(candidate.weight, piece, self._layout)
        if id(candidate.weight) in self.in_use:
            self.in_use[id(candidate.weight)] = piece.astype(candidate.weight.dtype)

    def _value(self, weight: paddle.Tensor) -> paddle.Tensor:
        found = self.in_use.get(id(weight))
        return self._layout.whole(weight).detach() if found is None else found
