"""SR-STE (Zhou et al., 2021): the mask is learned while the model trains.

The parameters hold dense, latent values. A layer computes with the N largest of every M, the gradient passes
straight through to all M, and the pruned ones decay, so that the mask settles.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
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
from ..upstream.tensors import flat_view, host_copy, local, moved_to, size_of


def held_steps(args: TrainingArguments, max_steps: int) -> int:
    """The first steps, in which no mask moves: twice the warm-up, and half of the run at most.

    While the rate climbs to its peak, straight-through updates unsettle a model more than its masks gain.
    """
    return min(2 * (args.warmup_steps or int(args.warmup_ratio * max_steps)), max_steps // 2)


def _straight_through(weight: paddle.Tensor, keep: paddle.Tensor) -> paddle.Tensor:
    """The masked weight, with the gradient of the whole one: the pruned values are taken off as constants."""
    with paddle.amp.auto_cast(False):
        pruned = local(weight).detach().clone()
        held.zero_pruned(pruned, ~keep)
    if weight.is_dist():
        pruned = dtensor_from_local(pruned, weight.process_mesh, weight.placements)
    return weight - pruned


class _MaskedForward:
    """A layer's `forward` on masked weights. Unlike a hook, it runs after those that gather the weight."""

    def __init__(self, layer: nn.Layer, inner: Callable[..., Any], pattern: Pattern, axis: int) -> None:
        self.layer, self.inner, self.pattern, self.axis = layer, inner, pattern, axis
        self.provide: Callable[[paddle.Tensor], paddle.Tensor] = self.afresh

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with substituted([self.layer], self.provide):
            return self.inner(*args, **kwargs)

    def afresh(self, weight: paddle.Tensor) -> paddle.Tensor:
        """For a layer that no run looks after: a copy, or one whose run was interrupted."""
        if weight.ndim < 2:
            return weight
        return _straight_through(weight, flat_view(unchecked_mask(local(weight), self.pattern, self.axis)))

    def __deepcopy__(self, memo: dict[int, Any]) -> "_MaskedForward":
        return _MaskedForward(deepcopy(self.layer, memo), deepcopy(self.inner, memo), self.pattern, self.axis)


def unmask_layers(model: nn.Layer) -> None:
    for layer in model.sublayers(include_self=True):
        if isinstance(layer.forward, _MaskedForward):
            layer.forward = layer.forward.inner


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
        self._hooks = ExitStack()
        self._wrappers: list[_MaskedForward] = []
        unmask_layers(selection.model)
        owners = {id(layer): (layer, one.axis) for one in selection.chosen for layer in one.layers}
        for layer, axis in owners.values():
            layer.forward = wrapper = _MaskedForward(layer, layer.forward, pattern, axis)
            wrapper.provide = self._masked
            self._wrappers.append(wrapper)
        for one in selection.chosen:
            held.attach_mask(one.weight, None)
            if not one.weight.stop_gradient:
                self._hooks.callback(one.weight.register_hook(partial(self._note_gradient, one)).remove)

    @property
    def weights(self) -> list[paddle.Tensor]:
        return [one.weight for one in self._chosen.values()]

    def stop(self) -> None:
        self.let_go()
        unmask_layers(self._selection.model)

    def let_go(self) -> None:
        """The layers go on computing with the largest weights, whoever changes those next."""
        self._hooks.close()
        self._masks.clear()
        for wrapper in self._wrappers:
            wrapper.provide = wrapper.afresh

    def begin_step(self, holding: bool) -> None:
        """While `holding`, each update ends with the pruned values at zero, so the masks stay."""
        self._masks.clear()
        self._holding = holding

    def decay(self, weight: paddle.Tensor, layout: Layout, part: Part, share: float) -> None:
        """After an update, take `share` off the pruned values in this rank's part."""
        if id(weight) not in self._masks:
            return
        with layout.writing(
            weight, part, flat_view(self._masks[id(weight)], part.begin, part.size)
        ) as copies:
            for copy, keep in copies:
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
                    latent.append((one.weight, host_copy(stored)))
                    held.zero_pruned(stored, flat_view(keep, begin, size))
            with replaced(self, "_in_place", True):
                yield
        finally:
            for weight, values in latent:
                # Asked anew, because each forward pass of stage 3 replaces a slice.
                stored = layout.stored(weight)[0]
                held.write(stored, moved_to(values, stored.place))

    def _note_gradient(self, one: Candidate, _: paddle.Tensor) -> None:
        if id(one.weight) not in self._masks:
            self._bypassed = one.name

    def _mask(self, one: Candidate, whole: paddle.Tensor) -> paddle.Tensor:
        return flat_view(unchecked_mask(whole, self._pattern, one.axis))

    def _masked(self, weight: paddle.Tensor) -> paddle.Tensor:
        # A teacher's weights pass here too, and are not among the chosen.
        one = self._chosen.get(id(weight))
        if one is None or self._in_place:
            return weight
        if id(weight) not in self._masks:
            with paddle.amp.auto_cast(False):
                self._masks[id(weight)] = self._mask(one, local(weight))
        return _straight_through(weight, self._masks[id(weight)])
