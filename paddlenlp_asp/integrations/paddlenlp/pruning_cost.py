"""What pruning cost: the Trainer's own loss on the same few batches, before it, after it and at the end."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddlenlp.trainer import Trainer
from paddlenlp.utils.log import logger

from ...errors import ASPError, first_few, summary
from ...patches.semi_auto import loss_on_all_ranks, on_meshes
from ...pruning.sparse_model import SparseModel
from ...runtime.layers import evaluating_with
from ...runtime.patching import replaced
from ...training.controller import Controller
from .calibration_data import apart_from_training, draw

DENSE, PRUNED, FINAL = "asp_dense_loss", "asp_pruned_loss", "asp_final_loss"
CLOSING_LINE = "Sparsity check passed"
# Every checkpoint holds the history, so it must not grow with the run.
_MOST_ENTRIES = 1000


def with_entry(history: list[dict[str, Any]], logs: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a `log_history` with the numbers of one more line. The lines of pruning never drop out."""
    old, recent = history[:-_MOST_ENTRIES], history[-_MOST_ENTRIES:]
    kept = [entry for entry in old if any(name.startswith(("asp_dense_", "asp_pruned_")) for name in entry)]
    return [*kept, *recent, {name: value for name, value in logs.items() if isinstance(value, (int, float))}]


def logged_losses(trainer: Any) -> dict[str, float]:
    """Return the losses at the step of pruning, which a checkpoint keeps in its `log_history`."""
    entry: dict[str, float] = next((entry for entry in trainer.state.log_history if DENSE in entry), {})
    return {name: entry[name] for name in (DENSE, PRUNED) if name in entry}


def closing_line(sparse: SparseModel, losses: Mapping[str, float]) -> str:
    """Check the weights themselves, and raise if one lacks the pattern. It is collective."""
    if dense := sparse.dense_weights():
        raise ASPError(f"Sparsity check failed: not {sparse.pattern}: {first_few(dense)}.")
    line = f"{CLOSING_LINE}: all {len(sparse.report.pruned)} pruned weights are {sparse.pattern}."
    moments = {DENSE: "before pruning", PRUNED: "after it", FINAL: "at the end"}
    figures = [f"{losses[name]:.4f} {when}" for name, when in moments.items() if name in losses]
    return f"{line} Loss: {', '.join(figures)}." if figures else line


@contextmanager
def failing_softly() -> Iterator[None]:
    """Turn an error into a warning, so that a measurement never costs the run."""
    try:
        yield
    except Exception as error:  # a Trainer with a training_step of its own may fail here in any way
        logger.warning(f"Cannot measure what pruning costs: {type(error).__name__}: {summary(error)}")


class LossProbe:
    """Measures the loss on the batches that are held out of calibration. All its methods are collective."""

    def __init__(self, trainer: Any, controller: Controller) -> None:
        self._trainer, self._controller = trainer, controller
        self._batches: list[Any] | None = None

    def measure(self, name: str) -> dict[str, float]:
        """Return the loss under the key `name`, or nothing if this Trainer has no way to give it."""
        with failing_softly():
            if losses := self.losses():
                return {name: round(float(np.mean(losses)), 6)}
        self._batches = []
        return {}

    def losses(self) -> list[float]:
        """Return the loss on each batch."""
        if self._batches is None:
            self._batches = self._held_out()
        return self._losses_on(self._batches)

    def _held_out(self) -> list[Any]:
        drawn = draw(self._trainer, self._controller.sparse, with_calibration=False)
        if not drawn.held_out and self._controller.sparse.settings.calibrated:
            logger.warning(f"Calibration takes all of the training data, so {PRUNED} is not a held-out loss.")
        return drawn.held_out or draw(self._trainer, self._controller.sparse, True).calibration[:1]

    def _losses_on(self, batches: list[Any]) -> list[float]:
        trainer, controller = self._trainer, self._controller
        full = controller.sparse.layout().full
        with ExitStack() as stack:
            stack.enter_context(apart_from_training(trainer))
            stack.enter_context(controller.sparse_weights())
            stack.enter_context(
                evaluating_with(trainer.model, lambda weight: weight if weight.is_dist() else full(weight))
            )
            stack.enter_context(paddle.no_grad())
            if hasattr(trainer, "_stored_metrics"):
                # DPOTrainer would add these batches to its next evaluation.
                stack.enter_context(
                    replaced(trainer, "_stored_metrics", copy.deepcopy(trainer._stored_metrics))
                )
            return [self._loss(batch) for batch in batches]

    def _loss(self, batch: Any) -> float:
        trainer, args = self._trainer, self._trainer.args
        rows = None
        if args.enable_auto_parallel:
            rows = args.per_device_train_batch_size * args.dataset_world_size
        elif args.pipeline_parallel_degree > 1:
            rows = args.per_device_train_batch_size * args.gradient_accumulation_steps
        inputs = {name: _as_tensors(value, rows) for name, value in batch.items()}
        loss = None
        # For keys of its own, a Trainer may have a prediction_step, as DPO's has, or only compute_loss.
        has_own_step = type(trainer).prediction_step is not Trainer.prediction_step
        if args.enable_auto_parallel:
            inputs = on_meshes(trainer, inputs)
        elif rows or has_own_step or inputs.keys() >= set(trainer.label_names):
            model = trainer.model_wrapped if rows else trainer.model
            loss = trainer.prediction_step(model, dict(inputs), prediction_loss_only=True)[0]
        with trainer.autocast_smart_context_manager():
            if loss is None and self._controller.sparse.settings.needs_no_labels:
                loss = self._controller.teacher_loss(partial(trainer.model, **inputs))
            elif loss is None:
                loss = trainer.compute_loss(trainer.model, inputs)
        return loss_on_all_ranks(loss)


def _as_tensors(value: Any, rows: int | None) -> Any:
    """A pipeline or a mesh takes only batches of `rows` rows, so a smaller one is repeated to fill them."""
    if isinstance(value, list):
        return [_as_tensors(item, rows) for item in value]
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiub":
        return value
    return paddle.to_tensor(np.resize(value, (rows, *value.shape[1:])) if rows else value)
