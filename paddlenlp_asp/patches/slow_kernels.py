"""Avoids two CPU kernels that take ten times as long as others that give the same values.

- An addition that broadcasts along an inner axis, as that of an attention mask does along the heads.
- `pow(2)`, which the RMSNorm of Llama, Qwen2 and Mistral calls.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import paddle
from paddle import Tensor

from ..runtime.patching import wrapped


@contextmanager
def avoiding_slow_kernels() -> Iterator[None]:
    """Have the tensors on a CPU take the quicker kernels inside."""
    with wrapped(Tensor, "__add__", _add), wrapped(Tensor, "pow", _pow):
        yield


def _add(add: Callable[..., Tensor], scores: Tensor, mask: object) -> Tensor:
    """Copy a mask for each head before it is added."""
    if isinstance(mask, Tensor) and scores.ndim == mask.ndim == 4 and scores.place.is_cpu_place():
        shape = paddle.broadcast_shape(scores.shape, mask.shape)
        if shape != mask.shape:
            mask = mask.expand(shape)
    return add(scores, mask)


def _pow(power: Callable[..., Tensor], x: Tensor, y: object, name: str | None = None) -> Tensor:
    if type(y) is int and y == 2:
        return x.square()
    return power(x, y, name)
