"""SR-STE (Zhou et al., 2021): the mask is learned while the model trains.

The parameters hold dense, latent values. A layer computes with the N largest of every M, the gradient passes
straight through to all M, and the pruned ones decay, so that the mask settles.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import paddle
from paddle import nn
from paddle.distributed.auto_parallel.api import dtensor_from_local
from paddlenlp.trainer import TrainingArguments

from ..errors import ASPError
from ..masks import Pattern
from ..masks.arrays import operands
from ..masks.weights import unchecked_mask
from ..parallel.layout import Layout, Part
from ..pruning import held
from ..pruning.prune import settled_layout
from ..pruning.selection import Candidate, Selection
from ..upstream.layers import substituted
from ..upstream.patching import replaced
from ..upstream.ranks import from_all_ranks
from ..upstream.tensors import flat_view, local, size_of


def held_steps(args: TrainingArguments, max_steps: int) -> int:
    """The first steps, in which no mask moves: twice the warm-up, and half of the run at most.

    While the rate climbs to its peak, straight-through updates unsettle a model more than its masks gain.
    """
    return min(2 * (args.warmup_steps or int(args.warmup_ratio * max_steps)), max_steps // 2)


def straight_through(weight: paddle.Tensor, keep: paddle.Tensor) -> paddle.Tensor:
    """The masked weight, with the gradient of the whole one: the pruned values are taken off as constants."""
    with paddle.amp.auto_cast(False):
        pruned = local(weight).detach().clone()
        held.zero_pruned(pruned, ~keep)
    if weight.is_dist():
        pruned = dtensor_from_local(pruned, weight.process_mesh, weight.placements)
    return weight - pruned


class LearnedMasks:
    """From its creation until `stop`, the chosen layers compute with masks that follow their weights."""

    def __init__(self, selection: Selection, pattern: Pattern) -> None:
        self._selection = selection
        self._pattern = pattern
        self._chosen = {id(one.weight): one for one in selection.chosen}
        self._masks: dict[int, paddle.Tensor] = {}
        """Flat, as the present step's forward passes use them."""
        self._holding = False
        self._in_place = False
        self._bypassed: str | None = None
        self._wrappers = ExitStack()
        # Unlike a hook, a wrapped forward is sure to run after the hooks that gather the weight.
        for layer in {id(layer): layer for one in selection.chosen for layer in one.layers}.values():
            self._wrappers.enter_context(
                replaced(layer, "forward", partial(self._forward, layer, layer.forward))
            )
        for one in selection.chosen:
            held.attach_mask(one.weight, None)
            if not one.weight.stop_gradient:
                self._wrappers.callback(one.weight.register_hook(partial(self._note_gradient, one)).remove)

    @property
    def weights(self) -> list[paddle.Tensor]:
        return [one.weight for one in self._chosen.values()]

    def stop(self) -> None:
        self._wrappers.close()
        self._masks.clear()

    def begin_step(self, holding: bool) -> None:
        """While `holding`, each update ends with the pruned values at zero, so the masks stay."""
        self._masks.clear()
        self._holding = holding

    def decay(self, weight: paddle.Tensor, layout: Layout, part: Part, share: float) -> None:
        """After an update, take `share` off the pruned values in this rank's part."""
        if id(weight) not in self._masks:
            return
        for copy, keep in layout.copies(
            weight, part, flat_view(self._masks[id(weight)], part.begin, part.size)
        ):
            held.shrink_pruned(copy, keep, 0.0 if self._holding else 1 - min(share, 1.0))

    def check_used(self) -> None:
        """Before an update."""
        if self._bypassed:
            raise ASPError(
                f"sr_ste cannot mask {self._bypassed}, which is used outside its layer: exclude it."
            )

    def measure(self) -> dict[str, float]:
        """The share of the mask that the last update changed, and of the weights that the step used.

        Every rank must ask.
        """
        layout = settled_layout(self._selection)
        flips, used, size = 0, 0, 0
        for key, before in self._masks.items():
            one = self._chosen[key]
            (now, ops), (then, _) = operands(self._mask(one, layout.whole(one.weight))), operands(before)
            flips, used, size = flips + ops.total(now ^ then), used + ops.total(then), size + size_of(before)
        flips, used, size = map(sum, zip(*from_all_ranks((int(flips), int(used), size)), strict=True))
        return {"asp_flip_rate": round(flips / size, 8), "asp_density": round(used / size, 6)} if size else {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The parameters themselves are N:M inside. The latent values wait on the host."""
        if self._in_place:
            yield
            return
        layout, latent = settled_layout(self._selection), []
        try:
            for one in self._chosen.values():
                keep = self._mask(one, layout.whole(one.weight))
                stored, begin = layout.stored(one.weight)
                if size := size_of(stored):
                    latent.append((one.weight, stored.cpu().clone()))
                    held.zero_pruned(stored, flat_view(keep, begin, size))
            with replaced(self, "_in_place", True):
                yield
        finally:
            for weight, values in latent:
                # Asked anew, because each forward pass of stage 3 replaces a slice.
                stored = layout.stored(weight)[0]
                held.write(stored, values.to(stored.place))

    def _note_gradient(self, one: Candidate, _: paddle.Tensor) -> None:
        if id(one.weight) not in self._masks:
            self._bypassed = one.name

    def _mask(self, one: Candidate, whole: paddle.Tensor) -> paddle.Tensor:
        return flat_view(unchecked_mask(whole, self._pattern, one.axis))

    def _forward(self, layer: nn.Layer, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._in_place:
            return forward(*args, **kwargs)
        with substituted([layer], self._masked):
            return forward(*args, **kwargs)

    def _masked(self, weight: paddle.Tensor) -> paddle.Tensor:
        # A teacher's weights pass here too, and are not among the chosen.
        one = self._chosen.get(id(weight))
        if one is None:
            return weight
        if id(weight) not in self._masks:
            with paddle.amp.auto_cast(False):
                self._masks[id(weight)] = self._mask(one, local(weight))
        return straight_through(weight, self._masks[id(weight)])
