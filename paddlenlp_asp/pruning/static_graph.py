"""Static Programs: a mask variable for each weight, applied by the Program itself after each update.

The masks join the Program in `minimize`, as all ones, because an Executor that has run a Program does not
notice later changes to it. Pruning only fills them in.
"""

import functools
import json
from typing import Any

import numpy as np
import paddle
from paddlenlp.utils.log import logger

from ..config import ASPConfig
from ..errors import ASPError, first_few
from ..masks import Pattern
from ..masks.weights import is_finite, pruning_mask
from ..patches import programs
from .names import first_match
from .report import PruneReport, WeightReport
from .selection import check_report

_SUFFIX = "_asp_mask"
# Beside a mask in the scope: how the weight was pruned.
_NOTE = "_asp_pattern"


def append_masking(weight: Any, master: Any) -> None:
    """To the Program that is being built, after the update of `weight`."""
    if programs.reduction_axis(weight) is None:
        return
    keep = programs.persistent_ones(weight.name + _SUFFIX, weight.shape)
    for value in [weight] if master is None else [weight, master]:
        paddle.assign(paddle.where(keep, value, paddle.zeros_like(value)), value)


def prune_program(program: Any, settings: ASPConfig) -> PruneReport:
    programs.require_default_ir()
    weights = [weight for weight in program.global_block().all_parameters() if len(weight.shape) > 1]
    axes = {weight.name: programs.reduction_axis(weight) or 0 for weight in weights}
    entries = tuple(
        WeightReport(one.name, tuple(one.shape), _reason(one, settings), axes[one.name]) for one in weights
    )
    report = PruneReport(str(settings.pattern), entries)
    check_report(report, [one.name for one in weights], settings)
    chosen = [one for one in weights if one.name in report.pruned]
    masks = programs.variable_names(program)
    if bare := [one.name for one in chosen if programs.is_updated(one) and one.name + _SUFFIX not in masks]:
        raise ASPError(
            f"The Program would train {first_few(bare)} dense again: build it with "
            "decorate(optimizer).minimize(loss)."
        )
    needed = [name for one in chosen for name in (one.name, one.name + _SUFFIX) if name in masks]
    if absent := [name for name in needed if programs.stored(name) is None]:
        raise ASPError(f"{absent[0]} has no value yet: run the start-up program before prune_model.")
    if broken := [one.name for one in chosen if not is_finite(np.array(programs.stored(one.name)))]:
        raise ASPError(f"Cannot prune: NaN or infinite values in {first_few(broken)}.")
    for weight in chosen:
        _prune(weight.name, settings.pattern, axes[weight.name])
    logger.info(str(report))
    return report


def _prune(name: str, pattern: Pattern, axis: int) -> None:
    values = np.array(programs.stored(name))
    keep = pruning_mask(values, pattern, axis)
    programs.store(name, np.where(keep, values, values.dtype.type(0)))
    # By the scope and not the Program, which may be a clone for testing.
    if programs.stored(name + _SUFFIX) is not None:
        programs.store(name + _SUFFIX, keep)
        note = json.dumps([pattern.n, pattern.m, pattern.algo, axis]).encode()
        programs.store(name + _NOTE, np.frombuffer(note, np.uint8).copy())


@functools.cache
def watch_programs() -> None:
    """As in dynamic mode: no masks in checkpoints, loaded weights bring their own, dense gets a warning."""
    programs.leave_out_of_checkpoints(_SUFFIX)
    programs.after_load(_prune_again)
    programs.before_first_run(_warn_if_dense)


def _prune_again(program: Any) -> None:
    for weight in program.global_block().all_parameters():
        if (note := programs.stored(weight.name + _NOTE)) is not None:
            n, m, algo, axis = json.loads(np.array(note).tobytes())
            _prune(weight.name, Pattern(n, m, algo), axis)


def _warn_if_dense(program: Any) -> None:
    masks = [programs.stored(name) for name in programs.variable_names(program) if name.endswith(_SUFFIX)]
    if masks and all(mask is not None and np.array(mask).all() for mask in masks):
        logger.warning("The decorated Program has no pruned weight: it trains dense until prune_model.")


def _reason(weight: Any, settings: ASPConfig) -> str | None:
    if glob := first_match(settings.exclude, [weight.name]):
        return f"excluded by {glob}"
    axis = programs.reduction_axis(weight)
    if programs.is_embedding(weight) and (axis is None or not first_match(settings.include, [weight.name])):
        return "embedding"
    if axis is None:
        return "not a Linear or convolution weight"
    return settings.pattern.shape_problem(weight.shape, axis)
