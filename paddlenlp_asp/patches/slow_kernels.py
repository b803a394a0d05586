"""Avoids three CPU kernels that take ten times as long as others that give the same values.

- A sum or product that broadcasts along the heads, as with an attention mask or a rotary embedding.
- A product whose first factor is the one to broadcast, as in the RMSNorm of Llama, Qwen2 and Mistral.
- `pow(2)`, which that norm calls too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import paddle
from paddle import Tensor

from ..runtime.patching import wrapped


@contextmanager
def avoiding_slow_kernels() -> Iterator[None]:
    """Have the tensors on a CPU take the quicker kernels inside."""
    with (
        wrapped(Tensor, "__add__", _combine),
        wrapped(Tensor, "__mul__", _combine),
        wrapped(Tensor, "pow", _pow),
    ):
        yield


def _combine(operation: Callable[..., Tensor], left: Tensor, right: Tensor | float) -> Tensor:
    """Add or multiply with the larger tensor first, and with a copy of the smaller one for each head."""
    if not isinstance(right, Tensor) or left.ndim != right.ndim or not left.place.is_cpu_place():
        return operation(left, right)
    if left.size < right.size:
        return _combine(operation, right, left)
    if left.ndim == 4 and left.shape != right.shape:
        right = right.expand(paddle.broadcast_shape(left.shape, right.shape))
    return operation(left, right)


def _pow(power: Callable[..., Tensor], x: Tensor, y: object, name: str | None = None) -> Tensor:
    if type(y) is int and y == 2:
        return x.square()
    return power(x, y, name)
