"""A model set up for calibration, on any layout, and the way from a pruned matrix back into its weights."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import paddle
from paddle import distributed, nn

from ...errors import ASPError, summary
from ...masks.arrays import Array
from ...masks.weights import is_finite
from ...metadata import config_of
from ...patches.kernels import fix_kernel_switches
from ...runtime.layers import evaluating_with
from ...runtime.offload import fetched
from ...runtime.patching import replaced
from ...runtime.tensors import as_tensor
from ..mask_state import write_weight
from ..selection import Candidate
from ..sparse_model import SparseModel
from .algebra import as_array
from .batches import CalibrationBatch

Precision = Callable[[], AbstractContextManager[Any]]


def of_first_rank(values: paddle.Tensor) -> paddle.Tensor:
    """Ranks may have seen other data, and a GPU does not round the same way twice."""
    if distributed.is_initialized() and distributed.get_world_size() > 1:
        distributed.broadcast(values, 0)
    return values


@contextmanager
def naming_model_errors() -> Iterator[None]:
    """Turn an error of the user's model, in a forward or a backward pass, into a short message."""
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        raise ASPError(f"The model cannot run on a calibration batch: {summary(error)}") from error


class CalibrationContext:
    """Runs the model on detached weights, so that no optimizer, reducer or sharding hook notices.

    The weights of an `offloaded` model come to the device only for as long as they are used.
    """

    def __init__(
        self, sparse: SparseModel, precision: Precision = nullcontext, offloaded: bool = False
    ) -> None:
        self._fetch = fetched if offloaded else paddle.Tensor.detach
        self.model, self.split = sparse.model, sparse.split
        self.in_use: dict[int, paddle.Tensor] = {}
        """The tensor that stands in for a parameter at present, by the parameter's id."""
        self.has_rotated = False
        fix_kernel_switches(config_of(self.model))
        self._layout = sparse.layout()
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
        """Keep the block's full weights inside, which stage 3 would otherwise gather at each use."""
        self.in_use = {id(weight): self._value(weight) for weight in block.parameters()}
        try:
            yield
        finally:
            self.in_use = {}

    def call(self, layer: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._precision():
            return layer(*args, **kwargs)

    def run(self, batch: CalibrationBatch) -> Any:
        with naming_model_errors():
            return self.call(self.model, batch.args, batch.kwargs)

    def full(self, weight: paddle.Tensor) -> paddle.Tensor:
        """Return a parameter, joined from all tensor-parallel ranks."""
        return self.split.gathered(self._value(weight), self.split.split_axis(weight))

    def matrix(self, candidate: Candidate) -> Array:
        """Return the full weight as `[inputs, outputs]`."""
        full = self.full(candidate.weight)
        return as_array(full.T if candidate.axis else full)

    def shard(self, candidate: Candidate, matrix: Array) -> paddle.Tensor:
        """Return this rank's shard of what `matrix` returns, in float32."""
        # Check once, here, because a check inside a solver's loop makes the host wait for the device.
        if not is_finite(matrix):
            raise ASPError(f"Pruning {candidate.name} gave NaN or infinite values, which were not written.")
        full = as_tensor(matrix.T if candidate.axis else matrix)
        return self.split.local_shard(full, self.split.split_axis(candidate.weight)).contiguous()

    def commit(self, candidate: Candidate, shard: paddle.Tensor) -> None:
        axis = self.split.split_axis(candidate.weight)
        shard = self.split.local_shard(of_first_rank(self.split.gathered(shard, axis)), axis).contiguous()
        write_weight(candidate.weight, shard, self._layout)
        if id(candidate.weight) in self.in_use:
            self.in_use[id(candidate.weight)] = self._fetch(shard.astype(candidate.weight.dtype))

    def _value(self, weight: paddle.Tensor) -> paddle.Tensor:
        found = self.in_use.get(id(weight))
        return self._fetch(self._layout.full(weight)) if found is None else found
