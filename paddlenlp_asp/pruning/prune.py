"""Pruning a model in place."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import paddle
from paddle.amp.auto_cast import amp_guard, amp_state

from ..config import CALIBRATED_METHODS, CALIBRATION_TOKENS, DEFAULTS, PATTERN_SETTINGS, ASPConfig
from ..errors import ASPError
from ..runtime.offload import on_host
from ..storage.journal import Journal
from .calibration.batches import read_batches
from .calibration.context import CalibrationContext, Precision
from .calibration.pipeline import calibrate, cannot_calibrate, check_calibration_layout
from .mask_state import UndecoratedGuard
from .metadata_checks import note_unsaved
from .report import PruneReport
from .sparse_model import SparseModel
from .static_graph import prune_program

_TOKENS_PER_INPUT = 8


def prune_model(model: Any, *, calibration: Any = None, **settings: Any) -> PruneReport:
    """Prune `model`, a Layer or a static Program, in place, and return what was pruned or skipped and why.

    The settings are `pattern`, `mask_algo`, `method`, `include` and `exclude`, as in the `asp_*` flags, but
    the method is `magnitude` unless you give another. A weight that has the pattern already keeps its mask.
    To train afterwards, pass the optimizer to `decorate`.

    Any method but `magnitude` needs `calibration`: batches of the model's inputs, each a dict, a tuple or one
    array. With several ranks, the call is then collective.
    """
    if "start_step" in settings:
        raise ASPError("prune_model prunes at once and takes no start_step: call it at that step.")
    parsed = ASPConfig.parse(**{"method": "magnitude"} | settings).with_method_for(trained=True)
    for_trainers = sorted(settings.keys() - {*PATTERN_SETTINGS, "method", "recipe"})
    if for_trainers or parsed.recipe != DEFAULTS["recipe"]:
        name = for_trainers[0] if for_trainers else f"recipe {parsed.recipe}"
        raise ASPError(f"prune_model takes no {name}: that needs a Trainer, with ASPCallback or ASPTrainer.")
    if parsed.calibrated and calibration is None:
        raise ASPError(f"{parsed.method} needs calibration: some batches of the model's inputs.")
    if calibration is not None and not parsed.calibrated:
        raise ASPError(f"magnitude does not use calibration: set method to {', '.join(CALIBRATED_METHODS)}.")
    if isinstance(model, (paddle.pir.Program, paddle.base.framework.Program)):
        if parsed.calibrated:
            raise cannot_calibrate(parsed, "a static Program")
        return prune_program(model, parsed)
    if not paddle.in_dynamic_mode():
        raise ASPError("In static mode, prune_model takes the main Program.")
    sparse = SparseModel(model, parsed)
    sparse.check_adapters()
    if sparse.dense_weights():
        note_unsaved(model)
    if parsed.calibrated:
        check_calibration_layout(sparse)
        prune_calibrated(sparse, lambda: calibration, _precision_in_force())
    sparse.apply_masks()
    guard = UndecoratedGuard()
    for chosen in sparse.chosen:
        guard.watch(chosen.name, chosen.weight)
    return sparse.report


def _precision_in_force() -> Precision:
    """Return a way to enter the caller's `auto_cast` again."""
    state = amp_state() or {}
    names = state.keys() & inspect.signature(amp_guard).parameters
    return partial(amp_guard, **{name: state[name] for name in names}) if state else nullcontext


def calibration_tokens(sparse: SparseModel) -> int:
    """Return how many tokens to calibrate on by default. A layer's Hessian needs several for each input."""
    widest = max(entry.shape[entry.axis] for entry in sparse.report if entry.pruned)
    return max(CALIBRATION_TOKENS, _TOKENS_PER_INPUT * widest)


def prune_offloaded(sparse: SparseModel, calibration: Any, journal: Journal | None = None) -> None:
    """Prune a model whose weights stay on the host, in whatever dtype they have."""
    if sparse.settings.calibrated:
        check_calibration_layout(sparse)
        prune_calibrated(sparse, lambda: calibration, nullcontext, offloaded=True, journal=journal)
    with on_host():
        sparse.apply_masks(store=False)


def prune_calibrated(
    sparse: SparseModel,
    draw: Callable[[], Any],
    precision: Precision,
    offloaded: bool = False,
    journal: Journal | None = None,
) -> None:
    """Give sparse values to the chosen weights that lack the pattern. `apply_masks` must follow."""
    sparse.check_finite()
    if dense := set(sparse.dense_weights()):
        pending = [candidate for candidate in sparse.chosen if candidate.name in dense]
        batches = read_batches(sparse.model, draw())
        context = CalibrationContext(sparse, precision, offloaded)
        # Only the model may run in mixed precision. Under it, a write into a weight would go to a copy.
        # T5 takes any auto_cast for float16, even one that is off.
        with paddle.amp.auto_cast(False) if amp_state() else nullcontext():
            calibrate(context, pending, batches, sparse.settings, journal)
        sparse.rotated |= context.has_rotated


def dry_run_calibration(sparse: SparseModel, batches: Any, precision: Precision) -> None:
    """Run the model on one batch, so that bad data fails now and not at the step of pruning."""
    context = CalibrationContext(sparse, precision)
    with context.open():
        context.run(read_batches(sparse.model, batches)[0])
