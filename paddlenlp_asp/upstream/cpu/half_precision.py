"""Mixed precision with half storage and fp32 compute.

On a CPU, `auto_cast`, `decorate` and the loss scaler switch themselves off, and most operations have no half
kernel. Here they stay on, with every operation on the list that is computed in fp32. Master weights, master
gradients and the scaler are Paddle's own.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import paddle
from paddle import _C_ops
from paddle.base import core, framework

from ..patching import Overlay, supply, wrap
from ..tensors import overwrite

_HALF = (paddle.float16, paddle.bfloat16)
# Positions in the arguments of _C_ops.adamw_.
_MASTER, _MULTI_PRECISION = 8, 18


def install() -> None:
    auto_cast = import_module("paddle.amp.auto_cast")
    for module in (auto_cast, import_module("paddle.amp.grad_scaler")):
        supply(module, "_dygraph_tracer", _tracer_of_a_custom_device)
    supply(auto_cast, "_is_custom_device_bfloat16_supported", lambda: True)
    operations = {*core._get_registered_phi_kernels("function"), *core._get_all_register_op_kernels("all")}
    supply(auto_cast, "_update_list", lambda *_: (set(), operations))
    wrap(_C_ops, "adamw_", _adamw)


def _tracer_of_a_custom_device() -> Any:
    tracer = framework._dygraph_tracer()
    return tracer and Overlay(
        tracer, _expected_place=Overlay(tracer._expected_place, is_custom_place=lambda: True)
    )


def _adamw(adamw: Callable[..., Any], *args: Any) -> Any:
    """The fp32 kernel on the master weight, then the cast back."""
    weight, gradient, master = args[0], args[1], args[_MASTER]
    if weight.dtype not in _HALF or master is None:
        return adamw(*args)
    wide = list(args)
    wide[0], wide[1], wide[_MASTER], wide[_MULTI_PRECISION] = master, gradient.astype("float32"), None, False
    result = adamw(*wide)
    overwrite(weight, master)
    return result
