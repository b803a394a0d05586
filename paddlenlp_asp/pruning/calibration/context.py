"""A model set up for calibration, on any layout, and the way from a pruned matrix back into its weights."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import paddle
from paddle import Tensor, distributed, nn

from ...errors import ASPError, explaining
from ...masks.weights import is_finite
from ...metadata import config_of
from ...patches.kernels import fix_kernel_switches
from ...runtime.layers import evaluating_with
from ...runtime.offload import fetched
from ...runtime.patching import replaced
from ..mask_state import write_weight
from ..selection import Candidate
from ..sparse_model import SparseModel
from .batches import CalibrationBatch, Inputs

Precision = Callable[[], AbstractContextManager[object]]
"""Returns the `auto_cast` in which the model runs, or a context that does nothing."""


def of_first_rank(values: Tensor) -> Tensor:
    """Overwrite `values` with those of the first rank, and return them.

    Ranks may have seen other data, and a GPU does not round the same way twice.
    """
    if distributed.is_initialized() and distributed.get_world_size() > 1:
        distributed.broadcast(values, 0)
    return values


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

    def use(self, weight: Tensor, shard: Tensor) -> None:
        """Have the held block compute with `shard` in the place of `weight`. The model is unchanged."""
        self.in_use[weight] = shard.astype(self.in_use[weight].dtype).detach()

    def call(self, layer: nn.Layer, args: tuple[object, ...], kwargs: Inputs) -> object:
        """Call the model or one of its layers, in the run's precision."""
        with self._precision():
            return layer(*args, **kwargs)

    def run(self, batch: CalibrationBatch) -> None:
        """Run the model on `batch`, for the sake of the hooks on its layers."""
        with naming_model_errors():
            self.call(batch.reader_in(self.model), batch.args, batch.kwargs)

    def full(self, weight: Tensor) -> Tensor:
        """Return a parameter, joined from all tensor-parallel ranks."""
        return self.split.gathered(self._value(weight), self.split.split_axis(weight))

    def matrix(self, candidate: Candidate) -> Tensor:
        """Return the full weight as `[inputs, outputs]`."""
        full = self.full(candidate.weight)
        if candidate.axis:
            full = full.T
        return full.astype("float32").contiguous()

    def shard(self, candidate: Candidate, matrix: Tensor) -> Tensor:
        """Return this rank's shard of a full weight `[inputs, outputs]`, in float32."""
        # Check once, here, because a check inside a solver's loop makes the host wait for the device.
        if not is_finite(matrix):
            raise ASPError(f"Pruning {candidate.name} gave NaN or infinite values, which were not written.")
        if candidate.axis:
            matrix = matrix.T
        return self.split.local_shard(matrix, self.split.split_axis(candidate.weight)).contiguous()

    def commit(self, candidate: Candidate, shard: Tensor) -> None:
        """Write a pruned `shard` into the model. All replicas get the values of the first one."""
        weight = candidate.weight
        axis = self.split.split_axis(weight)
        shard = self.split.local_shard(of_first_rank(self.split.gathered(shard, axis)), axis).contiguous()
        write_weight(weight, shard, self._layout)
        if weight in self.in_use:
            self.in_use[weight] = self._fetch(shard.astype(weight.dtype))

    def _value(self, weight: Tensor) -> Tensor:
        if weight in self.in_use:
            return self.in_use[weight]
        return self._fetch(self._layout.full(weight))
