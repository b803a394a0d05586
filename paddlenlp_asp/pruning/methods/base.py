"""What a calibrated pruning method must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import paddle
from paddle import nn

from ...masks import Pattern
from ...masks.arrays import Array
from ...storage.journal import Journal, is_finished
from ..calibration.batches import CalibrationBatch
from ..calibration.context import CalibrationContext
from ..calibration.hessian import HessianAccumulator
from ..calibration.saved_blocks import restore_block, save_block
from ..calibration.tracing import Call, Group, advance
from ..selection import Candidate


class Method(ABC):
    """A method overrides `solver`. One that refines a block as a unit overrides `prune_block` too."""

    diagonal_hessian = False
    """Whether `solver` needs only the Hessian's diagonal, which is each input's sum of squares."""
    limits_long_rows = False
    """Whether an input that is far longer than the others counts in the Hessian as one of a usual length."""
    min_batches = 1
    """Fewer batches than these are split into smaller ones."""
    sequence_parallel = True
    """Whether the method can run under sequence parallel."""

    def __init__(self, context: CalibrationContext, pattern: Pattern) -> None:
        self.context, self.pattern = context, pattern

    def more_batches(self, batches: list[CalibrationBatch]) -> list[CalibrationBatch]:
        """Return batches to calibrate on besides the user's."""
        return []

    def accumulator(self, groups: list[Group]) -> HessianAccumulator:
        return HessianAccumulator(self.context, groups, self.diagonal_hessian, self.limits_long_rows)

    @abstractmethod
    def solver(self, hessian: Array) -> Callable[[Array], Array]:
        """Return a function from a dense weight `[inputs, outputs]` to a sparse one.

        `hessian` is `X.T @ X` over the layer's inputs. Layers that read the same input share one solver.
        """

    def prune_layers(self, hessians: HessianAccumulator) -> list[Candidate]:
        """Prune each layer for which `hessians` has seen data, and return those."""
        done = []
        for group, hessian in hessians.take():
            solve = self.solver(hessian)
            for candidate in group:
                pruned = solve(self.context.matrix(candidate))
                self.context.commit(candidate, self.context.shard(candidate, pruned))
            done += group
        return done

    def prune_chain(
        self,
        chain: list[nn.Layer],
        groups: list[list[Group]],
        hidden: list[paddle.Tensor],
        calls: list[Call],
        journal: Journal | None,
    ) -> Iterator[list[Candidate]]:
        """Prune a chain of blocks in order, and yield the weights of each block when they are done.

        `groups` has the layers of each block. `hidden` and `calls` are the first block's inputs, by batch.
        """
        self.begin_chain(hidden)
        for block, inside in zip(chain, groups, strict=False):
            with self.context.holding(block):
                done = self._prune_or_restore(block, inside, hidden, calls, journal)
                if block is not chain[len(groups) - 1]:
                    advance(self.context, block, hidden, calls)
            yield done

    def _prune_or_restore(
        self,
        block: nn.Layer,
        groups: list[Group],
        hidden: list[paddle.Tensor],
        calls: list[Call],
        journal: Journal | None,
    ) -> list[Candidate]:
        """Prune a block and save it in the `journal`, unless an earlier run has done so."""
        if journal is None or not groups:
            return self.prune_block(block, groups, hidden, calls)
        candidates = [candidate for group in groups for candidate in group]
        folder = journal.folder("block", [candidate.name for candidate in candidates])
        if is_finished(folder):
            self.skip_block(block, calls)
            return restore_block(self.context, candidates, folder)
        pruned = self.prune_block(block, groups, hidden, calls)
        save_block(self.context, pruned, folder)
        return pruned

    def begin_chain(self, hidden: list[paddle.Tensor]) -> None:
        """See the first block's inputs."""

    def skip_block(self, block: nn.Layer, calls: list[Call]) -> None:
        """See a block that an earlier run has pruned, while it is still dense."""

    def prune_block(
        self, block: nn.Layer, groups: list[Group], hidden: list[paddle.Tensor], calls: list[Call]
    ) -> list[Candidate]:
        hessians = self.accumulator(groups)
        for call, states in zip(calls, hidden, strict=True) if groups else ():
            with hessians.watching(call.batch):
                call.run(self.context, block, states)
        return self.prune_layers(hessians)
