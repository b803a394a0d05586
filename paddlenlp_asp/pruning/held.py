"""The mask that a pruned weight carries with it, so that no registry is needed."""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from ..masks import Pattern
from ..masks.arrays import operands
from ..parallel.layout import Layout, Part
from ..upstream.tensors import as_tensor, flat_view, size_of
from .bits import pack, unpack


@dataclass
class HeldMask:
    """The flat mask of `part`, on the weight's device: a byte a weight, or a bit if `part` is repeated."""

    pattern: Pattern
    axis: int
    part: Part
    stored: paddle.Tensor | None
    in_use: bool = False
    """Whether an optimizer has taken the mask over."""

    @classmethod
    def of(cls, pattern: Pattern, axis: int, part: Part, keep: paddle.Tensor | None) -> "HeldMask":
        return cls(pattern, axis, part, pack(keep) if part.repeated else keep)

    @property
    def keep(self) -> paddle.Tensor | None:
        return unpack(self.stored, self.part.size) if self.part.repeated else self.stored

    @property
    def bytes_held(self) -> int:
        return 0 if self.stored is None else size_of(self.stored)

    def __deepcopy__(self, memo: dict[int, Any]) -> "HeldMask":
        # Paddle copies a parameter's attributes on every move between devices. Nothing writes to `stored`.
        return HeldMask(self.pattern, self.axis, self.part, self.stored)


def mask_of(weight: paddle.Tensor) -> HeldMask | None:
    return getattr(weight, "asp_mask", None)


def attach_mask(weight: paddle.Tensor, mask: HeldMask | None) -> None:
    if mask or mask_of(weight):
        weight.asp_mask = mask
        weight.set_value = _NoticingLoads(weight)


class _NoticingLoads:
    """A weight's `set_value`, which `set_state_dict` calls. New values may come with another mask."""

    def __init__(self, weight: paddle.Tensor) -> None:
        self._weight = weakref.ref(weight)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        weight = self._weight()
        paddle.Tensor.set_value(weight, *args, **kwargs)
        distrust_mask(weight)


def distrust_mask(weight: paddle.Tensor) -> None:
    """Have the mask read from the weight again before the next update."""
    if mask := mask_of(weight):
        mask.in_use = False


def layout_for(weight: paddle.Tensor) -> Layout | None:
    """The layout of the decorated optimizer that trains `weight`, if one is alive."""
    reference = getattr(weight, "asp_layout", None)
    return reference and reference()


def attach_layout(weight: paddle.Tensor, layout: Layout) -> None:
    weight.asp_layout = weakref.ref(layout)


def write_weight(weight: paddle.Tensor, values: paddle.Tensor, layout: Layout) -> None:
    """Put `values` in the weight, or in this rank's slice of it, and in its master copy."""
    part, flat = layout.part(weight), values.flatten()
    stored, begin = layout.stored(weight)
    if size := size_of(stored):
        write(stored, flat[begin : begin + size])
    with layout.writing(weight, part, None) as copies:
        for master, _ in copies[1:]:
            write(master, flat[part.begin : part.begin + part.size])


def write(target: paddle.Tensor, values: paddle.Tensor) -> None:
    """In place, so that a view of a fused buffer stays one."""
    operands(flat_view(target))[0][:] = operands(values.astype(target.dtype).flatten().contiguous())[0]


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
        values, kept = operands(flat_view(tensor).astype("float32"))[0], operands(keep)[0]
        shrunk = values * (kept.astype("float32") * (1 - factor) + factor)
        write(tensor, as_tensor(shrunk))


def mark_kept_zeros(tensor: paddle.Tensor, keep: paddle.Tensor) -> None:
    """Write kept weights that are zero as -0.0, so that the saved weights alone give back the mask."""
    values, ops = operands(flat_view(tensor))
    if isinstance(values, np.ndarray):
        bits = values.view(f"i{values.itemsize}")
        bits[operands(keep)[0] & ~ops.nonzero(ops.widen(values))] = np.iinfo(bits.dtype).min
    else:
        values.masked_fill_(keep & ~ops.nonzero(values), -0.0)


def present(tensor: paddle.Tensor) -> Any:
    """Flat flags: whatever is not 0.0, the value of a pruned weight."""
    values, ops = operands(flat_view(tensor))
    return ops.nonzero(values) | ops.negative(values)
