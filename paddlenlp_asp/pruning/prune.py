"""Pruning a model in place."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import paddle
from paddle import nn
from paddle.amp.auto_cast import amp_guard, amp_state

from ..config import CALIBRATED_METHODS, CALIBRATION_TOKENS, PATTERN_SETTINGS, ASPConfig
from ..errors import ASPError
from ..patches.slow_kernels import avoiding_slow_kernels
from ..runtime.offload import on_host
from ..runtime.speed import using_tensor_cores
from ..storage.journal import Journal
from .calibration.batches import CalibrationBatch, read_batches
from .calibration.context import CalibrationContext, Precision
from .calibration.pipeline import calibrate, cannot_calibrate, check_calibration_layout
from .mask_state import UndecoratedGuard
from .metadata_checks import note_unsaved
from .report import PruneReport
from .sparse_model import SparseModel
from .static_graph import prune_program

WriteText = Callable[[float], Sequence[object]]
"""Returns about so many tokens of the dense model's own text, as samples, or nothing if it cannot write."""
_TOKENS_PER_INPUT = 8
# Of the usual tokens. The two texts then cost as much as the user's alone does with its varied copies.
_SHARE_OF_EACH_TEXT = 2 / 3


def prune_model(
    model: nn.Layer | paddle.pir.Program, *, calibration: object = None, **settings: object
) -> PruneReport:
    """Prune a model in place, so that its weights have an N:M pattern.

    A weight that has the pattern already keeps its mask. To train afterwards, pass the optimizer to
    `decorate`.

    Args:
        model: A Layer, or in static mode the main Program.
        calibration: Batches of the model's inputs, each a dict, a tuple or one array. Every method but
            `magnitude` needs them. With several ranks, the call is then collective.
        **settings: Any of these, as in the `asp_*` flags:
            `pattern`: N weights are kept of every M. The default is "2:4".
            `mask_algo`: "mask_1d", or for transposable masks "mask_2d_greedy" or "mask_2d_best".
            `method`: "magnitude", which is the default here, "wanda", "sparsegpt" or "reconstruct".
            `include`: Globs on `state_dict` names, of weights to prune besides the default ones.
            `exclude`: Globs of weights to leave dense.

    Returns:
        A report that prints as a table. Its `pruned` lists the names of the pruned weights, and its `skipped`
        says why each other one stays dense.

    Raises:
        ASPError: If the settings or the calibration data do not fit the model.
    """
    config = ASPConfig.parse(**{"method": "magnitude"} | settings).with_method_for(trained=True)
    for name in settings:
        if name not in (*PATTERN_SETTINGS, "method"):
            raise ASPError(
                f"prune_model takes no {name}: that needs a Trainer, with ASPCallback or ASPTrainer."
            )
    if config.calibrated and calibration is None:
        raise ASPError(f"{config.method} needs calibration: some batches of the model's inputs.")
    if calibration is not None and not config.calibrated:
        raise ASPError(f"magnitude does not use calibration: set method to {', '.join(CALIBRATED_METHODS)}.")
    if isinstance(model, (paddle.pir.Program, paddle.base.framework.Program)):
        if config.calibrated:
            raise cannot_calibrate(config, "a static Program")
        return prune_program(model, config)
    if not paddle.in_dynamic_mode():
        raise ASPError("In static mode, prune_model takes the main Program.")

    sparse = SparseModel(model, config)
    sparse.check_adapters()
    if sparse.dense_weights():
        note_unsaved(model)
    if config.calibrated:
        prune_calibrated(sparse, calibration, _current_precision())
    sparse.apply_masks()
    guard = UndecoratedGuard()
    for chosen in sparse.chosen:
        guard.watch(chosen.name, chosen.weight)
    return sparse.report


def prune_offloaded(sparse: SparseModel, calibration: object, journal: Journal, own_text: WriteText) -> None:
    """Prune a model whose weights stay on the host, in whatever dtype they have."""
    if sparse.settings.calibrated:
        prune_calibrated(sparse, calibration, nullcontext, own_text, offloaded=True, journal=journal)
    with on_host():
        sparse.apply_masks(store=False)


def prune_calibrated(
    sparse: SparseModel,
    calibration: object,
    precision: Precision,
    own_text: WriteText | None = None,
    offloaded: bool = False,
    journal: Journal | None = None,
) -> None:
    """Give sparse values to the chosen weights that lack the pattern. `apply_masks` must follow.

    A language model's `own_text` is added to the `calibration` data. A `journal` keeps each finished block,
    so that a stopped run goes on from there.
    """
    sparse.check_finite()
    dense = set(sparse.dense_weights())
    if not dense:
        return
    check_calibration_layout(sparse)
    candidates = [candidate for candidate in sparse.chosen if candidate.name in dense]
    batches = read_batches(sparse.model, calibration)
    own_batches: list[CalibrationBatch] = []
    if own_text:
        with precision():
            batches, own_batches = _with_own_text(sparse, batches, own_text)
    context = CalibrationContext(sparse, precision, offloaded)
    # Only the model may run in mixed precision. Under it, a write into a weight would go to a copy.
    # T5 takes any auto_cast for float16, even one that is off.
    full_precision = paddle.amp.auto_cast(False) if amp_state() else nullcontext()
    with full_precision, using_tensor_cores(), avoiding_slow_kernels():
        calibrate(context, candidates, batches, own_batches, journal)


def dry_run_calibration(sparse: SparseModel, batches: object, precision: Precision) -> None:
    """Run the model on one batch, so that bad data fails now and not at the step of pruning."""
    context = CalibrationContext(sparse, precision)
    with context.open():
        context.run(read_batches(sparse.model, batches)[0])


def calibration_tokens(sparse: SparseModel) -> int:
    """Return how many tokens to calibrate on by default. A layer's Hessian needs several for each input."""
    widest = max(entry.shape[entry.axis] for entry in sparse.report if entry.pruned)
    return max(CALIBRATION_TOKENS, _TOKENS_PER_INPUT * widest)


def _with_own_text(
    sparse: SparseModel, batches: list[CalibrationBatch], own_text: WriteText
) -> tuple[list[CalibrationBatch], list[CalibrationBatch]]:
    """Return the user's batches to keep, and as many tokens of the model's own, or more for a short text."""
    totals = np.cumsum([batch.tokens for batch in batches])
    each = totals[-1]
    if not sparse.settings.calibration_samples:
        each = _SHARE_OF_EACH_TEXT * calibration_tokens(sparse)
    samples = own_text(each + max(each - totals[-1], 0))
    if not samples:
        return batches, []
    return batches[: np.searchsorted(totals, each) + 1], read_batches(sparse.model, samples)


def _current_precision() -> Precision:
    """Return a way to enter the caller's `auto_cast` again."""
    state = amp_state()
    if not state:
        return nullcontext
    names = state.keys() & inspect.signature(amp_guard).parameters
    return partial(amp_guard, **{name: state[name] for name in names})
