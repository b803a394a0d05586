"""Fixes the gradient through a frozen LayerNorm on a CPU.

The kernel multiplies the input's gradient by the norm's weight only if that weight needs a gradient too.
"""

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle.nn.layer import norm

from .patching import wrap


@functools.cache
def fix_frozen_layer_norm() -> None:
    wrap(norm, "layer_norm", _layer_norm)


def _layer_norm(original: Callable[..., Any], x: Any, *args: Any, weight: Any = None, **options: Any) -> Any:
    needs_gradient = paddle.in_dynamic_mode() and paddle.is_grad_enabled() and not x.stop_gradient
    if needs_gradient and weight is not None and weight.stop_gradient and not x.place.is_gpu_place():
        weight = weight.detach()
        weight.stop_gradient = False
    return original(x, *args, weight=weight, **options)
