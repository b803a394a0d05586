"""The inside of a static Program under Paddle's default IR."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle

from ..errors import ASPError
from ..runtime.optimizers import master_weight
from ..runtime.patching import wrap

_MATMULS = ("pd_op.matmul", "pd_op.linear_v2", "pd_op.fused_gemm_epilogue")
_CONVOLUTIONS = ("pd_op.conv2d", "pd_op.conv3d", "pd_op.depthwise_conv2d")
_TRANSPOSED_CONVOLUTIONS = ("pd_op.conv2d_transpose", "pd_op.conv3d_transpose")
_TRANSPOSES = ("transpose_y", "trans_y", "transpose_weight")


def is_program(value: Any) -> bool:
    return isinstance(value, (paddle.pir.Program, paddle.base.framework.Program))


def require_default_ir() -> None:
    if not paddle.get_flags("FLAGS_enable_pir_api")["FLAGS_enable_pir_api"]:
        raise ASPError("Static graphs need Paddle's default IR: unset FLAGS_enable_pir_api.")


def after_each_update(updater: Any, append: Callable[[Any, Any], None]) -> None:
    """While `minimize` builds the update, call `append(weight, its master weight or None)`."""

    def build(original: Callable[..., Any], params_grads: Any, *args: Any, **kwargs: Any) -> Any:
        operations = original(params_grads, *args, **kwargs)
        for weight, gradient in params_grads["params"] if isinstance(params_grads, dict) else params_grads:
            if gradient is not None:
                append(weight, master_weight(updater, weight.name))
        return operations

    wrap(updater, "_pir_create_optimization_pass", build)


def leave_out_of_checkpoints(suffix: str) -> None:
    """Make `static.save` and `static.load` skip the variables whose names end in `suffix`."""

    def listed(original: Callable[..., Any], program: Any) -> tuple[list[Any], list[Any]]:
        parameters, others = original(program)
        return parameters, [variable for variable in others if not variable.name.endswith(suffix)]

    for module in (paddle.static.pir_io, paddle.static.io):
        wrap(module, "get_pir_parameters", listed)


def after_load(action: Callable[[Any], None]) -> None:
    """Call `action(program)` after each `static.load` or `static.set_program_state`."""

    def load(original: Callable[..., Any], program: Any, *args: Any, **kwargs: Any) -> None:
        original(program, *args, **kwargs)
        if isinstance(program, paddle.pir.Program):
            action(program)

    wrap(paddle.static.io, "load_pir", load)
    wrap(paddle.static, "set_program_state", load)


def before_first_run(action: Callable[[Any], None]) -> None:
    """Call `action(program)` when an Executor first runs a Program."""

    def run(original: Any, executor: Any, program: Any = None, *args: Any, **kwargs: Any) -> Any:
        running = paddle.static.default_main_program() if program is None else program
        if isinstance(running, paddle.pir.Program) and not hasattr(running, "asp_has_run"):
            running.asp_has_run = True
            action(running)
        return original(executor, program, *args, **kwargs)

    wrap(paddle.static.Executor, "run", run)


def _uses(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each operation that reads `value`, or a copy or cast of it, together with what it reads."""
    for operation in value.all_used_ops():
        if operation.name() in ("pd_op.assign", "pd_op.cast", "pd_op.unsqueeze"):
            yield from _uses(operation.result(0))
        else:
            yield operation, value


def reduction_axis(weight: Any) -> int | None:
    """Return the reduction axis of the weight of a matrix product or a convolution, and otherwise None."""
    for operation, value in _uses(weight):
        name = operation.name()
        products = _MATMULS + _CONVOLUTIONS + _TRANSPOSED_CONVOLUTIONS
        if name in products and operation.operand_source(1).is_same(value):
            if name not in _MATMULS:
                return int(name in _CONVOLUTIONS)
            if len(weight.shape) == 2:
                return int(any(operation.attrs().get(flag) for flag in _TRANSPOSES))
    return None


def is_embedding(weight: Any) -> bool:
    return any(operation.name() == "pd_op.embedding" for operation, _ in _uses(weight))


def is_updated(weight: Any) -> bool:
    """Return whether an optimizer writes to `weight`. Such operations' names end in an underscore."""
    operations = [operation for user in weight.all_used_ops() for operation in (user, *_after_combine(user))]
    return any(operation.name().endswith("_") for operation in operations)


def _after_combine(operation: Any) -> list[Any]:
    return operation.result(0).all_used_ops() if operation.name() == "builtin.combine" else []


def variable_names(program: Any) -> set[str]:
    attributes = (operation.attrs() for operation in program.global_block().ops)
    return {found[key] for found in attributes for key in ("name", "parameter_name") if key in found}


def persistent_ones(name: str, shape: list[int]) -> Any:
    ones = paddle.nn.initializer.Constant(1)
    return paddle.pir.core.create_persistable_value(dtype="bool", shape=shape, name=name, initializer=ones)


def stored(name: str) -> Any:
    """Return a variable's tensor in the current scope, or None if it has no value."""
    variable = paddle.static.global_scope().find_var(name)
    return variable.get_tensor() if variable and variable.get_tensor()._is_initialized() else None


def store(name: str, values: np.ndarray) -> None:
    """Set a variable's values, on its GPU if it is on one and otherwise on the host."""
    tensor = paddle.static.global_scope().var(name).get_tensor() if stored(name) is None else stored(name)
    if not tensor._is_initialized():
        return tensor.set(values, paddle.CPUPlace())
    place = tensor._place()
    tensor.set(values, paddle.CUDAPlace(place.gpu_device_id()) if place.is_gpu_place() else paddle.CPUPlace())
