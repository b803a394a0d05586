"""What pruning cost: the Trainer's own loss on the same few batches, before it, after it and at the end."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
from paddlenlp.trainer import Trainer
from paddlenlp.utils.log import logger

from ...errors import ASPError, first_few, summary
from ...files import Json
from ...patches.semi_auto import loss_on_all_ranks, on_meshes
from ...pruning.sparse_model import SparseModel
from ...runtime.layers import evaluating_with
from ...runtime.patching import replaced
from .calibration_data import apart_from_training, as_tensors, draw

if TYPE_CHECKING:
    from .sparse_run import SparseRun

DENSE = "asp_dense_loss"
PRUNED = "asp_pruned_loss"
FINAL = "asp_final_loss"
CLOSING_LINE = "Sparsity check passed"
# Every checkpoint holds the history, so it must not grow with the run.
_MOST_ENTRIES = 1000


def with_entry(history: list[Json], logs: Json) -> list[Json]:
    """Return a `log_history` with the numbers of one more line. The lines of pruning never drop out."""
    of_pruning = filter(_is_of_pruning, history[:-_MOST_ENTRIES])
    numbers = {name: value for name, value in logs.items() if isinstance(value, (int, float))}
    return [*of_pruning, *history[-_MOST_ENTRIES:], numbers]


def _is_of_pruning(entry: Json) -> bool:
    return any(name.startswith(("asp_dense_", "asp_pruned_")) for name in entry)


def logged_losses(trainer: Trainer) -> dict[str, float]:
    """Return the losses at the step of pruning, which a checkpoint keeps in its `log_history`."""
    for entry in trainer.state.log_history:
        if DENSE in entry:
            return {name: entry[name] for name in (DENSE, PRUNED) if name in entry}
    return {}


def closing_line(sparse: SparseModel, losses: Mapping[str, float]) -> str:
    """Return the line that ends a run, or raise if a weight lacks the pattern. It is collective."""
    dense = sparse.dense_weights()
    if dense:
        raise ASPError(f"Sparsity check failed: not {sparse.pattern}: {first_few(dense)}.")
    line = f"{CLOSING_LINE}: all {len(sparse.report.pruned)} pruned weights are {sparse.pattern}."
    moments = {DENSE: "before pruning", PRUNED: "after it", FINAL: "at the end"}
    figures = [f"{losses[name]:.4f} {moment}" for name, moment in moments.items() if name in losses]
    if figures:
        line += f" Loss: {', '.join(figures)}."
    return line


@contextmanager
def failing_softly() -> Iterator[None]:
    """Turn an error into a warning, so that a measurement never costs the run."""
    try:
        yield
    except Exception as error:  # a Trainer with a training_step of its own may fail here in any way
        logger.warning(f"Cannot measure what pruning costs: {type(error).__name__}: {summary(error)}")


@dataclass
class LossProbe:
    """Measures the loss on the batches that are held out of calibration. All its methods are collective."""

    _run: SparseRun
    _batches: list[Any] | None = None
    """None until they are drawn. Empty once a measurement has failed, so that it warns only once."""

    def measure(self, name: str) -> dict[str, float]:
        """Return the loss under the key `name`, or nothing if this Trainer has no way to give it."""
        with failing_softly():
            losses = self.losses()
            if losses:
                return {name: round(float(np.mean(losses)), 6)}
        self._batches = []
        return {}

    def losses(self) -> list[float]:
        """Return the loss on each batch."""
        if self._batches is None:
            self._batches = self._draw_batches()
        trainer = self._run.trainer
        layout = self._run.sparse.layout()

        def whole(weight: paddle.Tensor) -> paddle.Tensor:
            return weight if weight.is_dist() else layout.full(weight)

        keeping_metrics: AbstractContextManager[None] = nullcontext()
        if hasattr(trainer, "_stored_metrics"):
            # DPOTrainer would add these batches to its next evaluation.
            keeping_metrics = replaced(trainer, "_stored_metrics", copy.deepcopy(trainer._stored_metrics))
        with (
            apart_from_training(trainer),
            self._run.sparse_weights(),
            evaluating_with(trainer.model, whole),
            paddle.no_grad(),
            keeping_metrics,
        ):
            return [loss_on_all_ranks(self._loss(batch)) for batch in self._batches]

    def _draw_batches(self) -> list[Any]:
        trainer = self._run.trainer
        sparse = self._run.sparse
        held_out = draw(trainer, sparse, with_calibration=False).held_out
        if held_out:
            return held_out
        if sparse.settings.calibrated:
            logger.warning(f"Calibration takes all of the training data, so {PRUNED} is not a held-out loss.")
        return draw(trainer, sparse, with_calibration=True).calibration[:1]

    def _loss(self, batch: Mapping[str, object]) -> paddle.Tensor:
        """Return the loss by the Trainer's `prediction_step`, or by its `compute_loss` if that gives none."""
        trainer = self._run.trainer
        args = trainer.args
        loss = None
        if args.enable_auto_parallel:
            rows = args.per_device_train_batch_size * args.dataset_world_size
            inputs = on_meshes(trainer, as_tensors(batch, rows))
        elif args.pipeline_parallel_degree > 1:
            inputs = as_tensors(batch, args.per_device_train_batch_size * args.gradient_accumulation_steps)
            loss = trainer.prediction_step(trainer.model_wrapped, dict(inputs), prediction_loss_only=True)[0]
        else:
            inputs = as_tensors(batch)
            # For keys of its own, a Trainer may have a prediction_step, as DPO's has, or only compute_loss.
            has_own_step = type(trainer).prediction_step is not Trainer.prediction_step
            if has_own_step or inputs.keys() >= set(trainer.label_names):
                loss = trainer.prediction_step(trainer.model, dict(inputs), prediction_loss_only=True)[0]
        if loss is not None:
            return loss
        with trainer.autocast_smart_context_manager():
            if self._run.sparse.settings.needs_no_labels:
                return self._run.teacher_loss(partial(trainer.model, **inputs))
            return trainer.compute_loss(trainer.model, inputs)
