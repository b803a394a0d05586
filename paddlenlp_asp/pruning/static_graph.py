"""Static Programs: a mask variable for each weight, applied by the Program itself after each update.

The masks join the Program in `minimize`, as all ones, because an Executor that has run a Program does not
notice later changes to it. Pruning only fills them in. All of this is for Paddle's default IR.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import astuple
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
from paddle import pir, static
from paddlenlp.utils.log import logger

from ..config import ASPConfig
from ..errors import ASPError, first_few
from ..masks import Pattern
from ..masks.weights import is_finite, pruning_mask
from ..runtime.optimizers import master_weight
from ..runtime.patching import run_after, run_before, wrap
from .names import UNKNOWN_KIND, first_match
from .report import PruneReport, WeightReport
from .selection import check_report

if TYPE_CHECKING:
    from paddle.base.core import DenseTensor
    from paddle.optimizer import Optimizer

# A weight's mask is the variable with this suffix.
_MASK = "_asp_mask"
# This variable, beside a mask in the scope, says how the weight was pruned.
_NOTE = "_asp_pattern"
_MATMULS = ("pd_op.matmul", "pd_op.linear_v2", "pd_op.fused_gemm_epilogue")
_CONVOLUTION_AXES = {
    "pd_op.conv2d": 1,
    "pd_op.conv3d": 1,
    "pd_op.depthwise_conv2d": 1,
    "pd_op.conv2d_transpose": 0,
    "pd_op.conv3d_transpose": 0,
}


def decorate_static(updater: Optimizer) -> None:
    """Have the optimizer's `minimize` build a Program that masks each weight after its update."""
    _require_default_ir()
    if paddle.distributed.get_world_size() > 1:
        raise ASPError("Sparse training of a static graph on several ranks is unsupported: use dynamic mode.")
    if "asp_static" not in vars(updater):
        updater.asp_static = True
        wrap(updater, "_pir_create_optimization_pass", functools.partial(_build_masked_update, updater))
        _patch_static_api()


def prune_program(program: pir.Program, settings: ASPConfig) -> PruneReport:
    """Prune the Program's weights in the current scope, and fill in their masks."""
    _require_default_ir()
    weights = {weight.name: weight for weight in program.global_block().all_parameters() if weight.ndim > 1}
    report = PruneReport(
        str(settings.pattern), tuple(_entry(weight, settings) for weight in weights.values())
    )
    check_report(report, list(weights), settings)
    variables = _variable_names(program)
    unmasked = [
        name for name in report.pruned if _is_updated(weights[name]) and name + _MASK not in variables
    ]
    if unmasked:
        raise ASPError(
            f"The Program would train {first_few(unmasked)} dense again: build it with "
            "decorate(optimizer).minimize(loss)."
        )
    for name in report.pruned:
        for variable in (name, name + _MASK):
            if variable in variables and _stored(variable) is None:
                raise ASPError(f"{variable} has no value yet: run the start-up program before prune_model.")
    broken = [name for name in report.pruned if not is_finite(np.array(_stored(name)))]
    if broken:
        raise ASPError(f"Cannot prune: NaN or infinite values in {first_few(broken)}.")
    for entry in report:
        if entry.pruned:
            _prune(entry.name, settings.pattern, entry.axis)
    logger.info(str(report))
    return report


def _require_default_ir() -> None:
    if not paddle.get_flags("FLAGS_enable_pir_api")["FLAGS_enable_pir_api"]:
        raise ASPError("Static graphs need Paddle's default IR: unset FLAGS_enable_pir_api.")


def _entry(weight: pir.Value, settings: ASPConfig) -> WeightReport:
    """Decide whether a weight is pruned."""
    axis = _reduction_axis(weight)
    excluding_glob = first_match(settings.exclude, [weight.name])
    is_embedding = any(operation.name() == "pd_op.embedding" for operation, _ in _uses(weight))
    reason: str | None
    if excluding_glob:
        reason = f"excluded by {excluding_glob}"
    elif is_embedding and (axis is None or not first_match(settings.include, [weight.name])):
        reason = "embedding"
    elif axis is None:
        reason = UNKNOWN_KIND
    else:
        reason = settings.pattern.shape_problem(weight.shape, axis)
    return WeightReport(weight.name, tuple(weight.shape), reason, axis or 0)


def _prune(name: str, pattern: Pattern, axis: int) -> None:
    values = np.array(_stored(name))
    keep = pruning_mask(values, pattern, axis)
    values[~keep] = 0
    _store(name, values)
    # Ask the scope and not the Program, which may be a clone for testing.
    if _stored(name + _MASK) is not None:
        _store(name + _MASK, keep)
        note = json.dumps([astuple(pattern), axis]).encode()
        _store(name + _NOTE, np.array(list(note), np.uint8))


# The patches of Paddle's functions.


def _build_masked_update(
    updater: Optimizer, build_update: Callable[..., list[pir.Operation]], params_grads: Any, **kwargs: object
) -> list[pir.Operation]:
    """Append the optimizer's update to the Program, and then the masking of each weight and master weight."""
    operations = build_update(params_grads, **kwargs)
    if isinstance(params_grads, dict):
        params_grads = params_grads["params"]
    for weight, gradient in params_grads:
        if gradient is None or _reduction_axis(weight) is None:
            continue
        keep = pir.core.create_persistable_value(
            "bool", weight.shape, weight.name + _MASK, initializer=paddle.nn.initializer.Constant(1)
        )
        for value in (weight, master_weight(updater, weight.name)):
            if value is not None:
                paddle.assign(paddle.where(keep, value, paddle.zeros_like(value)), value)
    return operations


@functools.cache
def _patch_static_api() -> None:
    """Keep masks out of checkpoints, read them from loaded weights, and warn of a dense Program."""
    wrap(static.pir_io, "get_pir_parameters", _variables_without_masks)
    wrap(static.io, "get_pir_parameters", _variables_without_masks)
    run_after(static.io, "load_pir", _prune_again)
    run_after(static, "set_program_state", _prune_again)
    run_before(static.Executor, "run", _warn_if_dense)


def _variables_without_masks(
    list_variables: Callable[[pir.Program], tuple[list[pir.Value], list[pir.Value]]], program: pir.Program
) -> tuple[list[pir.Value], list[pir.Value]]:
    """Return the parameters and the other variables that `static.save` and `static.load` handle."""
    parameters, others = list_variables(program)
    return parameters, [variable for variable in others if not variable.name.endswith(_MASK)]


def _prune_again(program: pir.Program, *_: object, **__: object) -> None:
    """After a load, prune each weight as it was pruned before."""
    if not isinstance(program, pir.Program):
        return
    for weight in program.global_block().all_parameters():
        note = _stored(weight.name + _NOTE)
        if note is not None:
            pattern_fields, axis = json.loads(np.array(note).tobytes())
            _prune(weight.name, Pattern(*pattern_fields), axis)


def _warn_if_dense(
    executor: static.Executor, program: pir.Program | None = None, *_: object, **__: object
) -> None:
    """Before the first run of a Program, warn if its masks are still all ones."""
    if program is None:
        program = static.default_main_program()
    if isinstance(program, pir.Program) and not hasattr(program, "asp_has_run"):
        program.asp_has_run = True
        masks = [_stored(name) for name in _variable_names(program) if name.endswith(_MASK)]
        if masks and all(mask is not None and np.array(mask).all() for mask in masks):
            logger.warning("The decorated Program has no pruned weight: it trains dense until prune_model.")


# The operations of a Program.


def _uses(value: pir.Value) -> Iterator[tuple[pir.Operation, pir.Value]]:
    """Yield each operation that reads `value`, or a copy or cast of it, together with what it reads."""
    for operation in value.all_used_ops():
        if operation.name() in ("pd_op.assign", "pd_op.cast", "pd_op.unsqueeze"):
            yield from _uses(operation.result(0))
        else:
            yield operation, value


def _reduction_axis(weight: pir.Value) -> int | None:
    """Return the reduction axis of the weight of a matrix product or a convolution, and otherwise None."""
    for operation, value in _uses(weight):
        name = operation.name()
        if name in _CONVOLUTION_AXES and operation.operand_source(1).is_same(value):
            return _CONVOLUTION_AXES[name]
        if name in _MATMULS and operation.operand_source(1).is_same(value) and weight.ndim == 2:
            flags = ("transpose_y", "trans_y", "transpose_weight")
            return int(any(map(operation.attrs().get, flags)))
    return None


def _is_updated(value: pir.Value) -> bool:
    """Return whether an optimizer writes to `value`. Such operations' names end in an underscore."""
    for operation in value.all_used_ops():
        if operation.name().endswith("_"):
            return True
        # A fused optimizer takes a list of weights.
        if operation.name() == "builtin.combine" and _is_updated(operation.result(0)):
            return True
    return False


def _variable_names(program: pir.Program) -> set[str]:
    names = set()
    for operation in program.global_block().ops:
        attributes = operation.attrs()
        names |= {attributes[key] for key in ("name", "parameter_name") if key in attributes}
    return names


# The values in the current scope.


def _stored(name: str) -> DenseTensor | None:
    """Return a variable's tensor, or None if it has no value."""
    variable = static.global_scope().find_var(name)
    if variable and variable.get_tensor()._is_initialized():
        return variable.get_tensor()
    return None


def _store(name: str, values: np.ndarray) -> None:
    """Set a variable's values, on its GPU if it is on one and otherwise on the host."""
    tensor = _stored(name)
    place = paddle.CPUPlace()
    if tensor is None:
        tensor = static.global_scope().var(name).get_tensor()
    elif tensor._place().is_gpu_place():
        place = paddle.CUDAPlace(tensor._place().gpu_device_id())
    tensor.set(values, place)
