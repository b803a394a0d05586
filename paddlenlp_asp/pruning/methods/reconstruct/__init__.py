"""`reconstruct` on a chain of blocks: a rotation of the heads, ADMM for each layer, and a fit of each block.

All errors of a layer count alike. Weighting them by their Fisher information does better on text like the
calibration's, but discounts the directions which that text seldom uses, and so ruins a model for other text.
Solving each layer on the pruned model's inputs has the same fault, so the Hessians are the dense model's.
"""

from collections.abc import Callable, Iterator
from functools import partial

import paddle
from paddle import nn

from ....masks.arrays import Array
from ...calibration.batches import CalibrationBatch
from ...calibration.tracing import Call, Group, advance
from ...selection import Candidate
from ..base import Method
from .admm import admm
from .fitting import FEWEST_STEPS, BlockExample, FittedWeight, fit_block
from .rotation import rotate_heads
from .spectrum import Spectrum
from .variation import varied_copies


class Reconstruct(Method):
    min_batches = FEWEST_STEPS
    sequence_parallel = False
    limits_long_rows = True

    def more_batches(self, batches: list[CalibrationBatch]) -> list[CalibrationBatch]:
        return varied_copies(batches)

    def solver(self, hessian: Array) -> Callable[[Array], Array]:
        return partial(admm, hessian=hessian, spectrum=Spectrum.of(hessian), pattern=self.pattern)

    def begin_chain(self, hidden: list[paddle.Tensor]) -> None:
        self._dense = list(hidden)

    def skip_block(self, block: nn.Layer, calls: list[Call]) -> None:
        advance(self.context, block, self._dense, calls)

    def prune_block(
        self, block: nn.Layer, groups: list[Group], hidden: list[paddle.Tensor], calls: list[Call]
    ) -> list[Candidate]:
        """Move the dense model's states through the block, and prune it to turn `hidden` into the same."""
        context, hessians, dense = self.context, self.accumulator(groups), self._dense
        for at, call in enumerate(calls):
            with hessians.watching(call.batch):
                dense[at] = call.run(context, block, dense[at])
        taken = list(hessians.take())
        rotate_heads(context, self.pattern, block, taken, partial(calls[0].run, context, block, hidden[0]))
        weights = list(self._one_shot(taken))
        if weights:
            fit_block(context, block, weights, list(map(BlockExample, calls, hidden, dense)))
        for weight in weights:
            context.commit(weight.candidate, weight.shard)
        return [weight.candidate for weight in weights]

    def _one_shot(self, hessians: list[tuple[Group, Array]]) -> Iterator[FittedWeight]:
        """Empty `hessians`, so that each is freed after use."""
        while hessians:
            group, hessian = hessians.pop(0)
            spectrum = Spectrum.of(hessian)
            for candidate in group:
                matrix = self.context.matrix(candidate)
                shard = self.context.shard(candidate, admm(matrix, hessian, spectrum, self.pattern))
                yield FittedWeight(
                    candidate, shard, float((matrix * matrix).mean()) ** 0.5, spectrum.strongest()
                )
