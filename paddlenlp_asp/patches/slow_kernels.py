"""Avoids CPU kernels that take several times as long as others that give the same values.

- A sum or product that broadcasts along the heads, as with an attention mask or a rotary embedding.
- A product whose first factor is the one to broadcast, as in the RMSNorm of Llama, Qwen2 and Mistral.
- `pow(2)`, which that norm calls too.
- A transposed view, which the next kernel would copy by a far slower routine than the transpose's own.
- AdamW, where it has no decay to apply.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor, _C_ops, _legacy_C_ops
from paddle.optimizer import adamw
from paddle.tensor import linalg

from ..runtime.patching import Overlay, replaced, wrapped


@contextmanager
def avoiding_slow_kernels() -> Iterator[None]:
    """On a CPU, take the quicker kernels inside."""
    if paddle.get_device() != "cpu":
        yield
        return
    with (
        wrapped(Tensor, "__add__", _combine),
        wrapped(Tensor, "__mul__", _combine),
        wrapped(Tensor, "pow", _pow),
        replaced(linalg, "_C_ops", Overlay(_C_ops, transpose=_transpose)),
        replaced(adamw, "_C_ops", Overlay(_C_ops, adamw_=_adamw)),
    ):
        yield


def _combine(operation: Callable[..., Tensor], left: Tensor, right: Tensor | float) -> Tensor:
    """Add or multiply with the larger tensor first, and with a copy of the smaller one for each head."""
    if not isinstance(right, Tensor) or left.ndim != right.ndim:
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


def _transpose(x: Tensor, axes: list[int]) -> Tensor:
    if paddle.in_dynamic_mode() and x.dtype == paddle.float32 and x.is_contiguous() and not x.is_dist():
        return _legacy_C_ops.transpose2(x, "axis", axes)[0]
    return _C_ops.transpose(x, axes)


def _adamw(*inputs: Any) -> object:
    """Take the step by the kernel that Adam has for lists of weights."""
    weight, gradient, rate, mean, square, _, beta1_power, beta2_power, _, skip, *settings = inputs
    beta1, beta2, epsilon, rate_ratio, decay, has_decay, *_, amsgrad = settings
    is_plain = weight.dtype == paddle.float32 and not weight.is_dist()
    if not is_plain or (decay and has_decay) or rate_ratio != 1 or skip is not None or amsgrad:
        return _C_ops.adamw_(*inputs)
    state = [weight], [gradient], [rate], [mean], [square], None, [beta1_power], [beta2_power], None
    return _C_ops.merged_adam_(*state, beta1, beta2, epsilon, False, False, False)
