"""SR-STE (Zhou et al., 2021): the mask is learned while the model trains.

The parameters hold dense, latent values. A layer computes with the N largest of every M, the gradient passes
straight through to all M, and the pruned ones decay, so that the mask settles.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import paddle
from paddlenlp.utils.log import logger

from ...errors import ASPError
from ...masks.arrays import operands
from ...masks.weights import unchecked_mask
from ...parallel.layout import Layout, ParamShard
from ...pruning import mask_state
from ...pruning.selection import Candidate
from ...runtime.patching import replaced
from ...runtime.ranks import count_over_ranks
from ...runtime.tensors import flat_view, host_copy, local, moved_to, overwrite, size_of
from ..masked_forward import MaskedForward, straight_through
from .base import Recipe


class SRSTE(Recipe):
    """The masks follow the latent weights at each step."""

    latent = True

    def start(self) -> None:
        self._axes = {candidate.weight: candidate.axis for candidate in self.sparse.chosen}
        """The reduction axis of each chosen weight."""
        self._masks: dict[paddle.Tensor, paddle.Tensor] = {}
        """The flat masks that the present step's forward passes use."""
        self._frozen = False
        self._in_place = False
        """Whether the parameters themselves are masked, as they are inside `sparse_weights`."""
        self._bypassed: str | None = None
        """The name of a weight that got a gradient without having been masked."""
        self._hooks = ExitStack()
        for candidate in self.sparse.chosen:
            for layer in candidate.layers:
                if not isinstance(layer.forward, MaskedForward):
                    layer.forward = MaskedForward(layer, layer.forward, self.sparse.pattern, candidate.axis)
                    self._hooks.enter_context(replaced(layer.forward, "provide", self._masked))
            mask_state.attach_mask(candidate.weight, None)
            if not candidate.weight.stop_gradient:
                hook = candidate.weight.register_hook(partial(self._note_gradient, candidate))
                self._hooks.callback(hook.remove)
        logger.info("The masks are learned by SR-STE.")
        self.sparse.log_report_once()

    def before_step(self, step: int) -> None:
        self._masks.clear()
        # While the rate climbs to its peak, straight-through updates cost a model more than new masks gain.
        self._frozen = step < min(2 * self.schedule.warmup_steps, self.schedule.max_steps // 2)

    def before_update(self) -> None:
        if self._bypassed:
            raise ASPError(
                f"sr_ste cannot mask {self._bypassed}, which is used outside its layer: exclude it."
            )

    def after_update(self, weight: paddle.Tensor, layout: Layout, shard: ParamShard, rate: float) -> None:
        """Decay the pruned values. While the masks are frozen, set them to zero, so that no mask moves."""
        if weight not in self._masks:
            return
        factor = 0.0 if self._frozen else 1 - min(self.sparse.settings.decay * rate, 1.0)
        mask = flat_view(self._masks[weight], shard.begin, shard.size)
        layout.update(weight, shard, mask, partial(mask_state.shrink_pruned, factor=factor))

    @contextmanager
    def sparse_weights(self) -> Iterator[None]:
        """Zero the pruned values in place, while the latent values wait on the host."""
        if self._in_place:
            yield
            return
        layout = self.sparse.layout()
        latent = []
        try:
            for weight in self._axes:
                keep = self._mask(weight, layout.full(weight))
                stored, begin = layout.stored(weight)
                size = size_of(stored)
                if size:
                    latent.append((weight, host_copy(stored)))
                    mask_state.zero_pruned(stored, flat_view(keep, begin, size))
            self._in_place = True
            yield
        finally:
            self._in_place = False
            for weight, values in latent:
                # Look it up again, because each forward pass of stage 3 replaces a slice.
                stored = layout.stored(weight)[0]
                overwrite(stored, moved_to(values, stored.place))

    def metrics(self) -> dict[str, float]:
        """Measure the fraction of the mask that the last update changed, and the density of the mask."""
        layout = self.sparse.layout()
        flips = used = size = 0
        for weight, before in self._masks.items():
            now, ops = operands(self._mask(weight, layout.full(weight)))
            then = operands(before)[0]
            flips += ops.total(now ^ then)
            used += ops.total(then)
            size += size_of(before)
        flips, used, size = count_over_ranks(flips, used, size)
        if not size:
            return {}
        return {"asp_flip_rate": round(flips / size, 8), "asp_density": round(used / size, 6)}

    def detach(self) -> None:
        """Let the layers go on computing with their largest weights, whoever changes those next."""
        self._hooks.close()
        self._masks.clear()

    def _note_gradient(self, candidate: Candidate, _: paddle.Tensor) -> None:
        if candidate.weight not in self._masks:
            self._bypassed = candidate.name

    def _mask(self, weight: paddle.Tensor, values: paddle.Tensor) -> paddle.Tensor:
        return flat_view(unchecked_mask(values, self.sparse.pattern, self._axes[weight]))

    def _masked(self, weight: paddle.Tensor) -> paddle.Tensor:
        """Return what a layer computes with in the place of `weight`."""
        # A teacher's weights pass through here too, and are not among the chosen ones.
        if weight not in self._axes or self._in_place:
            return weight
        if weight not in self._masks:
            with paddle.amp.auto_cast(False):
                self._masks[weight] = self._mask(weight, local(weight))
        return straight_through(weight, self._masks[weight])
