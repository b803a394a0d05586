"""A model set up for calibration, on any layout, and the way from a pruned matrix back into its weights."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import paddle
from paddle import Tensor, nn

from ...errors import ASPError, explaining
from ...masks.weights import is_finite
from ...metadata import config_of
from ...parallel.sharing import joined, own_share
from ...patches.kernels import fix_kernel_switches
from ...runtime.layers import evaluating_with
from ...runtime.offload import fetched
from ...runtime.patching import replaced
from ..selection import Candidate
from ..sparse_model import SparseModel
from .batches import CalibrationBatch, Inputs

Precision = Callable[[], AbstractContextManager[object]]
"""Returns the `auto_cast` in which the model runs, or a context that does nothing."""


def naming_model_errors() -> AbstractContextManager[None]:
    """Turn an error of the user's model, in a forward or a backward pass, into a short message."""
    return explaining("The model cannot run on a calibration batch", TypeError, ValueError, IndexError)


class CalibrationContext:
    """Runs the model on detached weights, so that no optimizer, reducer or sharding hook notices.

    The weights of an `offloaded` model come to the device only for as long as they are used.
    """

    def __init__(self, sparse: SparseModel, precision: Precision, offloaded: bool = False) -> None:
        self.sparse = sparse
        self.model = sparse.model
        self.split = sparse.split
        self.in_use: dict[Tensor, Tensor] = {}
        """For each parameter of the block that is held, the tensor with which the block computes."""
        fix_kernel_switches(config_of(self.model))
        self._fetch = fetched if offloaded else Tensor.detach
        self._layout = sparse.layout()
        self._precision = precision

    @contextmanager
    def open(self) -> Iterator[None]:
        """Put the model in evaluation mode, on detached weights. All other methods are called inside."""
        with evaluating_with(self.model, self._value), paddle.no_grad(), ExitStack() as stack:
            # A layer may reach a parameter by a reference of its own, and must leave no gradient on it.
            for weight in self.model.parameters():
                stack.enter_context(replaced(weight, "stop_gradient", True))
            yield

    @contextmanager
    def holding(self, block: nn.Layer) -> Iterator[None]:
        """Keep the block's full weights inside, which stage 3 would otherwise gather at each use."""
        self.in_use = {weight: self._value(weight) for weight in block.parameters()}
        try:
            yield
        finally:
            self.in_use = {}

    def use(self, candidate: Candidate, matrix: Tensor) -> None:
        """Have the held block compute with `matrix` in the place of a weight. The model is unchanged."""
        dtype = self.in_use[candidate.weight].dtype
        self.in_use[candidate.weight] = self._shard(candidate, matrix).astype(dtype).detach()

    def call(self, layer: nn.Layer, args: tuple[object, ...], kwargs: Inputs) -> object:
        """Call the model or one of its layers, in the run's precision."""
        with self._precision():
            return layer(*args, **kwargs)

    def run(self, batch: CalibrationBatch) -> None:
        """Run the model on `batch`, for the sake of the hooks on its layers."""
        with naming_model_errors():
            self.call(batch.reader_in(self.model), batch.args, batch.kwargs)

    def full(self, weight: Tensor, shard: Tensor | None = None) -> Tensor:
        """Return a parameter, or a `shard` of its shape, joined from all tensor-parallel ranks in float32."""
        if shard is None:
            shard = self._value(weight)
        return self.split.gathered(shard, self.split.split_axis(weight)).astype("float32")

    def matrix(self, candidate: Candidate, shard: Tensor | None = None) -> Tensor:
        """Return `full` of a weight as `[inputs, outputs]`."""
        full = self.full(candidate.weight, shard)
        return full.T.contiguous() if candidate.axis else full

    def own_columns(self, matrix: Tensor) -> Tensor:
        """Return the columns that this rank solves. A transposable mask has groups along them too."""
        return own_share(matrix, 1, self.sparse.pattern.m)

    def all_columns(self, candidate: Candidate, columns: Tensor) -> Tensor:
        """Return the matrix of which each rank has its `own_columns`."""
        return joined(columns, 1, self.split.full_shape(candidate.weight)[1 - candidate.axis])

    def commit(self, candidate: Candidate, matrix: Tensor) -> None:
        """Write a pruned `matrix`, which is the same on all ranks, into the model."""
        # Check once, here, because a check inside a solver's loop makes the host wait for the device.
        if not is_finite(matrix):
            raise ASPError(f"Pruning {candidate.name} gave NaN or infinite values, which were not written.")
        weight = candidate.weight
        self._layout.write(weight, self._shard(candidate, matrix))
        if weight in self.in_use:
            self.use(candidate, matrix.astype(weight.dtype))

    def _shard(self, candidate: Candidate, matrix: Tensor) -> Tensor:
        """Undo `matrix`."""
        if candidate.axis:
            matrix = matrix.T
        return self.split.local_shard(matrix, self.split.split_axis(candidate.weight)).contiguous()

    def _value(self, weight: Tensor) -> Tensor:
        if weight in self.in_use:
            return self.in_use[weight]
        return self._fetch(self._layout.full(weight))
