"""What a calibrated pruning method must provide. `calibration/pipeline.py` calls it."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from paddle import Tensor, nn

from ..calibration.batches import CalibrationBatch
from ..calibration.context import CalibrationContext
from ..calibration.hessian import HessianAccumulator
from ..calibration.tracing import BlockInput, Group
from ..selection import Candidate


class Method(ABC):
    """A way to prune Linear layers, given their inputs.

    A method overrides `solver`. One that refines a block as a unit overrides `prune_block` too.
    """

    diagonal_hessian = False
    """Whether `solver` needs only the Hessian's diagonal, which is each input's sum of squares."""
    limits_long_rows = False
    """Whether an input that is far longer than the others counts in the Hessian as one of a usual length."""
    min_batches = 1
    """Fewer batches than these are split into smaller ones."""
    sequence_parallel = True
    """Whether the method can run under sequence parallel."""

    def __init__(self, context: CalibrationContext) -> None:
        self.context = context
        self.pattern = context.sparse.pattern

    @abstractmethod
    def solver(self, hessian: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function from a dense weight `[inputs, outputs]` to a sparse one.

        `hessian` is `X.T @ X` over the layer's inputs. Layers that read the same input share one solver.
        With several ranks, it gets only some of a weight's columns.
        """

    def more_batches(self, batches: list[CalibrationBatch]) -> list[CalibrationBatch]:
        """Return batches to calibrate on besides the user's, for a model that cannot write its own text."""
        return []

    def begin_chain(self, inputs: list[BlockInput]) -> None:
        """Called before a chain of blocks is pruned, with the first block's input for each batch."""

    def skip_block(self, block: nn.Layer) -> None:
        """Called on a block with nothing to prune, or one whose pruned weights are about to be restored."""

    def prune_block(self, block: nn.Layer, groups: list[Group], inputs: list[BlockInput]) -> list[Candidate]:
        """Prune the `groups` of a block on the `inputs` that the pruned blocks before it give.

        Returns the weights that it has pruned.
        """
        hessians = HessianAccumulator(self, groups)
        for block_input in inputs:
            with hessians.watching(block_input.batch):
                block_input.run(block)
        return self.prune_layers(hessians)

    def prune_layers(self, hessians: HessianAccumulator) -> list[Candidate]:
        """Prune each layer for which `hessians` has seen data, and return the weights of those."""
        context = self.context
        done = []
        for group, hessian in hessians.take():
            solve = self.solver(hessian)
            for candidate in group:
                pruned = solve(context.own_columns(context.matrix(candidate)))
                context.commit(candidate, context.all_columns(candidate, pruned))
            done += group
        return done
