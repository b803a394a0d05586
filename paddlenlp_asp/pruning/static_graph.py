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
# This variable, beside a mask in the scope, says how the weight was pruned.
_NOTE = "_asp_pattern"


def decorate_static(updater: paddle.optimizer.Optimizer) -> None:
    """Have the optimizer's `minimize` build a Program that masks each weight after its update."""
    programs.require_default_ir()
    if paddle.distributed.get_world_size() > 1:
        raise ASPError("Sparse training of a static graph on several ranks is unsupported: use dynamic mode.")
    if "asp_static" not in vars(updater):
        updater.asp_static = True
        programs.after_each_update(updater, append_masking)
        watch_programs()


def append_masking(weight: Any, master: Any) -> None:
    """Append the masking of `weight` to the Program that is being built, after its update."""
    if programs.reduction_axis(weight) is None:
        return
    keep = programs.persistent_ones(weight.name + _SUFFIX, weight.shape)
    for value in [weight] if master is None else [weight, master]:
        paddle.assign(paddle.where(keep, value, paddle.zeros_like(value)), value)


def prune_program(program: Any, settings: ASPConfig) -> PruneReport:
    programs.require_default_ir()
    weights = [weight for weight in program.global_block().all_parameters() if len(weight.shape) > 1]
    axes = {weight.name: programs.reduction_axis(weight) or 0 for weight in weights}
    entries = (WeightReport(w.name, tuple(w.shape), _reason(w, settings), axes[w.name]) for w in weights)
    report = PruneReport(str(settings.pattern), tuple(entries))
    check_report(report, list(axes), settings)
    chosen = report.pruned
    updated = [weight.name for weight in weights if weight.name in chosen and programs.is_updated(weight)]
    masks = programs.variable_names(program)
    if bare := [name for name in updated if name + _SUFFIX not in masks]:
        raise ASPError(
            f"The Program would train {first_few(bare)} dense again: build it with "
            "decorate(optimizer).minimize(loss)."
        )
    needed = [name for weight in chosen for name in (weight, weight + _SUFFIX) if name in masks]
    if absent := [name for name in needed if programs.stored(name) is None]:
        raise ASPError(f"{absent[0]} has no value yet: run the start-up program before prune_model.")
    if broken := [name for name in chosen if not is_finite(np.array(programs.stored(name)))]:
        raise ASPError(f"Cannot prune: NaN or infinite values in {first_few(broken)}.")
    for name in chosen:
        _prune(name, settings.pattern, axes[name])
    logger.info(str(report))
    return report


def _prune(name: str, pattern: Pattern, axis: int) -> None:
    values = np.array(programs.stored(name))
    keep = pruning_mask(values, pattern, axis)
    programs.store(name, np.where(keep, values, values.dtype.type(0)))
    # Ask the scope and not the Program, which may be a clone for testing.
    if programs.stored(name + _SUFFIX) is not None:
        programs.store(name + _SUFFIX, keep)
        note = json.dumps([pattern.n, pattern.m, pattern.algo, axis]).encode()
        programs.store(name + _NOTE, np.frombuffer(note, np.uint8).copy())


@functools.cache
def watch_programs() -> None:
    """Keep masks out of checkpoints, read them from loaded weights, and warn of a dense Program."""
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
