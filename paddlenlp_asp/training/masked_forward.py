"""Layers that compute with a masked copy of a dense weight, and pass the gradient straight through."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

import paddle
from paddle import nn
from paddle.distributed.auto_parallel.api import dtensor_from_local

from ..masks import Pattern
from ..masks.weights import unchecked_mask
from ..pruning.mask_state import zero_pruned
from ..runtime.layers import substituted
from ..runtime.tensors import flat_view, local


def straight_through(weight: paddle.Tensor, keep: paddle.Tensor) -> paddle.Tensor:
    """Return the masked weight. The pruned values are subtracted as constants, so they get a gradient too."""
    with paddle.amp.auto_cast(False):
        pruned = local(weight).detach().clone()
        zero_pruned(pruned, ~keep)
    if weight.is_dist():
        pruned = dtensor_from_local(pruned, weight.process_mesh, weight.placements)
    return weight - pruned


@dataclass(eq=False)
class MaskedForward:
    """A layer's `forward` on masked weights. Unlike a hook, it runs after the hooks that gather them."""

    layer: nn.Layer
    inner: Callable[..., object]
    pattern: Pattern
    axis: int

    def __post_init__(self) -> None:
        self.provide: Callable[[paddle.Tensor], paddle.Tensor] = self.mask_by_magnitude
        """Gives the masked copy of a weight. A running recipe puts its own function here."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        with substituted([self.layer], self.provide):
            return self.inner(*args, **kwargs)

    def mask_by_magnitude(self, weight: paddle.Tensor) -> paddle.Tensor:
        """Mask the weight anew at each call. This serves a copied layer, or one whose run was interrupted."""
        if weight.ndim < 2:
            return weight
        return straight_through(weight, flat_view(unchecked_mask(local(weight), self.pattern, self.axis)))

    def __deepcopy__(self, memo: dict[int, object]) -> "MaskedForward":
        return MaskedForward(deepcopy(self.layer, memo), deepcopy(self.inner, memo), self.pattern, self.axis)


def unmask_layers(model: nn.Layer) -> None:
    """Give each layer its own `forward` back."""
    for layer in model.sublayers(include_self=True):
        if isinstance(layer.forward, MaskedForward):
            layer.forward = layer.forward.inner
