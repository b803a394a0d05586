"""`reconstruct` on a chain of blocks: a rotation of the heads, ADMM for each layer, and a fit of each block.

All errors of a layer count alike. Weighting them by their Fisher information does better on text like the
calibration's, but discounts the directions which that text seldom uses, and so ruins a model for other text.
Solving each layer on the pruned model's inputs has the same fault, so the Hessians are the dense model's.
"""

from collections.abc import Callable, Iterator
from copy import copy
from functools import partial

from paddle import Tensor, nn

from ...calibration.batches import CalibrationBatch
from ...calibration.hessian import HessianAccumulator
from ...calibration.tracing import BlockInput, Group
from ...selection import Candidate
from ..base import Method
from .admm import admm
from .fitting import FEWEST_STEPS, BlockExample, FittedWeight, fit_block
from .rotation import rotate_heads
from .spectrum import Spectrum
from .variation import varied_copies


class Reconstruct(Method):
    """Follows the hidden states of the dense model too, and has each pruned block give those."""

    min_batches = FEWEST_STEPS
    sequence_parallel = False
    limits_long_rows = True

    def solver(self, hessian: Tensor) -> Callable[[Tensor], Tensor]:
        return partial(admm, hessian=hessian, spectrum=Spectrum.of(hessian), pattern=self.pattern)

    def more_batches(self, batches: list[CalibrationBatch]) -> list[CalibrationBatch]:
        return varied_copies(batches)

    def begin_chain(self, inputs: list[BlockInput]) -> None:
        self._dense = list(map(copy, inputs))

    def skip_block(self, block: nn.Layer) -> None:
        for dense in self._dense:
            dense.advance(block)

    def prune_block(self, block: nn.Layer, groups: list[Group], inputs: list[BlockInput]) -> list[Candidate]:
        """Move the dense model's states through the block, and prune it to turn `inputs` into the same."""
        accumulator = HessianAccumulator(self, groups)
        examples = []
        for block_input, dense in zip(inputs, self._dense, strict=True):
            with accumulator.watching(dense.batch):
                dense.advance(block)
            examples.append(BlockExample(block_input, target=dense.hidden))
        hessians = list(accumulator.take())
        rotate_heads(self.context, block, hessians, inputs[0])
        weights = list(self._solved(hessians))
        if weights:
            fit_block(block, weights, examples)
        for weight in weights:
            self.context.commit(weight.candidate, weight.matrix())
        return [weight.candidate for weight in weights]

    def _solved(self, hessians: list[tuple[Group, Tensor]]) -> Iterator[FittedWeight]:
        """Prune each weight by ADMM. This empties `hessians`, so that each is freed after use."""
        while hessians:
            group, hessian = hessians.pop(0)
            spectrum = Spectrum.of(hessian)
            for candidate in group:
                yield FittedWeight(self.context, candidate, hessian, spectrum)
