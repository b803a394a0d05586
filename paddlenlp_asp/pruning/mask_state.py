"""The mask that a pruned weight carries with it, so that no registry is needed."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddlenlp.utils.log import logger

from ..masks import Pattern
from ..masks.arrays import Array, operands
from ..masks.weights import pruning_mask
from ..parallel.layout import EMPTY_SHARD, Layout, ParamShard
from ..runtime.tensors import as_tensor, flat_view, overwrite, pack, unpack

_WeightReference = Callable[[], paddle.Tensor]
"""A weak reference to a weight."""


@dataclass
class MaskState:
    """The flat mask of `shard`, on the weight's device: a byte a weight, or a bit if `shard` is repeated."""

    pattern: Pattern
    axis: int
    shard: ParamShard
    stored: paddle.Tensor | None
    in_use: bool = False
    """Whether an optimizer has taken the mask over."""
    adopted: bool = False
    """Whether the weight came sparse, by loading or copying, and its mask has yet to be read from it."""

    @property
    def keep(self) -> paddle.Tensor | None:
        """The mask as booleans, or None if this rank updates no part of the weight."""
        if self.shard.repeated:
            return unpack(self.stored, self.shard.size)
        return self.stored

    def __deepcopy__(self, memo: dict[int, object]) -> "MaskState":
        # Paddle copies a parameter's attributes on every move between devices. Nothing writes to `stored`.
        return replace(self, in_use=False)


def mask_of(weight: paddle.Tensor) -> MaskState | None:
    """Return the mask of a pruned weight, or None for a dense one."""
    return getattr(weight, "asp_mask", None)


def attach_mask(weight: paddle.Tensor, mask: MaskState | None) -> None:
    """Have `weight` carry `mask`, also through `set_value` and `deepcopy`. None takes its mask off."""
    if mask or mask_of(weight):
        weight.asp_mask = mask
        # A strong reference would make a cycle, which would keep the weight's memory for longer.
        reference = weakref.ref(weight)
        weight.set_value = partial(_set_value, reference)
        weight.__deepcopy__ = partial(_deepcopy, reference)


def adopt_mask(weight: paddle.Tensor, pattern: Pattern, axis: int) -> None:
    """Mark a weight that is sparse already. It takes no memory until an optimizer reads the mask from it."""
    attach_mask(weight, MaskState(pattern, axis, EMPTY_SHARD, None, adopted=True))


def invalidate_mask(weight: paddle.Tensor) -> None:
    """Have the mask read from the weight again before the next update."""
    mask = mask_of(weight)
    if mask:
        mask.in_use = False


def _set_value(reference: _WeightReference, *args: object, **kwargs: object) -> None:
    """Set a pruned weight's values, and invalidate its mask because the new values may have another."""
    paddle.Tensor.set_value(reference(), *args, **kwargs)
    invalidate_mask(reference())


def _deepcopy(reference: _WeightReference, memo: dict[object, Any]) -> paddle.Tensor:
    """Copy a pruned weight. Paddle's own `__deepcopy__` leaves out every attribute, and so the mask."""
    weight = reference()
    copy = type(weight).__deepcopy__(weight, memo)
    mask = mask_of(weight)
    if mask:
        adopt_mask(copy, mask.pattern, mask.axis)
        # All weights of one copied model share a guard, so that it warns once.
        guard = memo.setdefault(UndecoratedGuard, UndecoratedGuard())
        guard.watch(copy.name, copy)
    return copy


def layout_for(weight: paddle.Tensor) -> Layout | None:
    """Return the layout of the decorated optimizer that trains `weight`, if one is alive."""
    if hasattr(weight, "asp_layout"):
        return weight.asp_layout()
    return None


def attach_layout(weight: paddle.Tensor, layout: Layout) -> None:
    """Note that a decorated optimizer with this layout trains `weight`."""
    weight.asp_layout = weakref.ref(layout)


def prune_weight(weight: paddle.Tensor, pattern: Pattern, axis: int, layout: Layout) -> MaskState:
    """Give one weight the pattern, and attach the shard of its mask that this rank needs."""
    full = layout.full(weight)
    full_keep = flat_view(pruning_mask(full, pattern, axis))
    shard = layout.shard(weight)
    keep = None
    if shard.size:
        keep = flat_view(full_keep, shard.begin, shard.size).clone()
    apply_mask(full, full_keep)
    layout.update(weight, shard, keep, apply_mask)
    if shard.repeated:
        keep = pack(keep)
    mask = MaskState(pattern, axis, shard, keep)
    attach_mask(weight, mask)
    return mask


def restore_kept_zeros(weights: list[paddle.Tensor], layout: Layout) -> None:
    """Mark the zeros that are only a rounding of a loaded master weight, so that they stay kept."""
    half = [weight for weight in weights if weight.element_size() == 2 and not weight.is_dist()]
    for weight in half:
        with layout.writing(weight, layout.shard(weight), None) as copies:
            for master, _ in copies[1:]:
                mark_kept_zeros(copies[0][0], kept_elements(master))
    if half:
        layout.broadcast_shards(half)


def apply_mask(tensor: paddle.Tensor, keep: paddle.Tensor) -> None:
    """Set the pruned elements to 0.0 and the kept zeros to -0.0, in place."""
    zero_pruned(tensor, keep)
    mark_kept_zeros(tensor, keep)


def zero_pruned(tensor: paddle.Tensor, keep: paddle.Tensor) -> None:
    """Set the pruned elements to 0.0 in place, even a NaN. On a GPU the host does not wait."""
    values, _ = operands(flat_view(tensor))
    if isinstance(values, np.ndarray):
        # On the bit patterns, one product serves every dtype and is ten times as quick as Paddle's kernels.
        bits = values.view(f"i{values.itemsize}")
        np.multiply(bits, operands(keep)[0], out=bits)
    else:
        values.masked_fill_(~keep, 0.0)


def shrink_pruned(tensor: paddle.Tensor, keep: paddle.Tensor, factor: float) -> None:
    """Multiply the pruned elements by `factor`, in place."""
    with paddle.amp.auto_cast(False):
        values, _ = operands(flat_view(tensor).astype("float32"))
        flags, _ = operands(keep)
        overwrite(tensor, as_tensor(values * (flags.astype("float32") * (1 - factor) + factor)))


def mark_kept_zeros(tensor: paddle.Tensor, keep: paddle.Tensor) -> None:
    """Write kept weights that are zero as -0.0, so that the saved weights alone give back the mask."""
    values, ops = operands(flat_view(tensor))
    if isinstance(values, np.ndarray):
        bits = values.view(f"i{values.itemsize}")
        # The smallest integer has the sign bit alone, as -0.0 does.
        bits[operands(keep)[0] & ~ops.nonzero(ops.widen(values))] = np.iinfo(bits.dtype).min
    else:
        values.masked_fill_(keep & ~ops.nonzero(values), -0.0)


def kept_elements(tensor: paddle.Tensor) -> Array:
    """Read the flat mask from a pruned tensor: True for each element but 0.0, and so also for -0.0."""
    values, ops = operands(flat_view(tensor))
    return ops.nonzero(values) | ops.negative(values)


class UndecoratedGuard:
    """Acts on the gradient of a pruned weight that no decorated optimizer holds.

    A weight that was loaded sparse gets no gradient where it is zero, so it stays sparse under a stock
    Trainer. One that `prune_model` has pruned is free to turn dense, with one warning.
    """

    _has_warned = False

    def watch(self, name: str, weight: paddle.Tensor) -> None:
        """Look at each gradient of `weight` from now on."""
        if not (weight.stop_gradient or hasattr(weight, "asp_watched")):
            weight.asp_watched = True
            # Paddle's hooks are hidden from the garbage collector, so a strong reference would leak.
            weight.register_hook(partial(self._check, name, weakref.ref(weight)))

    def _check(self, name: str, reference: _WeightReference, gradient: paddle.Tensor) -> paddle.Tensor | None:
        """Return the gradient to use in the place of `gradient`, or None to leave it."""
        weight = reference()
        mask = mask_of(weight)
        if not mask or layout_for(weight):
            return None
        if mask.adopted and weight.shape == gradient.shape:
            return gradient * weight.detach().astype("bool").astype(gradient.dtype)
        if not self._has_warned:
            logger.warning(
                f"The pruned weight {name} is being trained without decorate(optimizer) or ASPCallback: "
                "the next optimizer step will make it dense."
            )
        self._has_warned = True
        return None
