"""A Trainer's checks: of its settings before a run, and of the weights of all ranks before a save."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from paddlenlp.peft import PrefixModelForCausalLM
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.utils.log import logger

from ...errors import ASPError
from ...lora.masking import adapters_of
from ...lora.pruned_base import check_base_can_be_saved
from ...metadata import Metadata, folder_metadata, model_metadata, set_metadata
from ...pruning.calibration.pipeline import cannot_calibrate, check_calibration_layout
from ...pruning.mask_state import attach_mask
from ...pruning.metadata_checks import saving_as
from ...pruning.sparse_model import SparseModel
from ...runtime.optimizers import is_decorated
from ...training.controller import Controller, recipe_class


def check_supported(args: TrainingArguments, sparse: SparseModel) -> None:
    if args.enable_auto_parallel and args.to_static:
        raise ASPError("Sparse training does not support to_static with enable_auto_parallel.")
    mode = mode_without_layers(args)
    settings, adapters = sparse.settings, adapters_of(sparse.model)
    if settings.distill and mode:
        remedy = "use asp_recipe fixed" if settings.retrains else "turn asp_distill and asp_teacher off"
        raise ASPError(f"Distillation does not support {mode}: {remedy}.")
    sparse.check_adapters()
    if recipe_class(settings).latent and (args.to_static or adapters):
        learns = "learns the masks from the weights, which LoRA freezes"
        cause = "does not support to_static" if args.to_static else learns
        raise ASPError(f"{settings.recipe} {cause}: use asp_recipe fixed.")
    if isinstance(sparse.model, PrefixModelForCausalLM) and sparse.dense_weights():
        raise ASPError(
            "Prefix tuning saves only the prefix, so the pruned weights would be lost. Prune first, with "
            "`paddlenlp-asp prune`, and tune the saved model."
        )
    # A model that has been pruned first needs no calibration.
    if settings.calibrated and sparse.dense_weights():
        check_can_prune(args, sparse)


def check_can_prune(args: TrainingArguments, sparse: SparseModel) -> None:
    """Raise if a run with these arguments cannot prune a dense model by its method."""
    if sparse.settings.calibrated:
        lora = adapters_of(sparse.model) and "LoRA, whose checkpoints would not hold the changed weights"
        if obstacle := mode_without_layers(args) or lora:
            raise cannot_calibrate(sparse.settings, f"under {obstacle}")
        check_calibration_layout(sparse)
    check_base_can_be_saved(args, sparse.model)


def mode_without_layers(args: TrainingArguments) -> str | None:
    """Return the mode, if any, in which a rank cannot run the model's layers one by one."""
    modes = {
        "to_static": args.to_static,
        "semi-auto parallel": args.enable_auto_parallel,
        "pipeline parallel": args.pipeline_parallel_degree > 1,
    }
    return next((name for name, applies in modes.items() if applies), None)


def keeps_pattern(trainer: Trainer) -> bool:
    """Return whether the Trainer has the callback, or was given a decorated optimizer."""
    callbacks = trainer.callback_handler.callbacks
    return any(hasattr(callback, "asp_settings") for callback in callbacks) or is_decorated(trainer.optimizer)


def warn_if_turning_dense(trainer: Trainer, checkpoint: str | None) -> None:
    """Warn if a sparse model is about to train without masks, and remove its metadata."""
    # Under LoRA the weights are frozen, and their adapters are masked.
    if keeps_pattern(trainer) or adapters_of(trainer.model):
        return
    if metadata := folder_metadata(checkpoint) if checkpoint else model_metadata(trainer.model):
        logger.warning(
            f"The weights are {metadata.settings.pattern} sparse, but asp is off: the model will turn dense. "
            "Set asp to true to keep the pattern."
        )
        for weight in trainer.model.parameters():
            attach_mask(weight, None)
    set_metadata(trainer.model, None)


@contextmanager
def checked_metadata(
    model: Any, controller: Controller | None, in_checkpoint: bool
) -> Iterator[Metadata | None]:
    """Have a save write the `asp` key only if the weights have the pattern, and yield that key's value."""
    metadata = model_metadata(model) or (controller.metadata() if controller else None)
    if metadata and controller and not in_checkpoint:
        # A final save has masked a recipe's latent weights.
        metadata = replace(metadata, latent=False)
    if metadata is None and controller and not in_checkpoint:
        logger.warning("The model is saved dense, because training has not reached asp_start_step.")
    dense = _dense_weights(model, controller, metadata) if metadata and not metadata.latent else []
    with saving_as(model, dense):
        yield None if dense else metadata


def _dense_weights(model: Any, controller: Controller | None, metadata: Metadata) -> list[str]:
    if controller and controller.metadata():
        return controller.sparse.dense_weights()
    return SparseModel.as_recorded(model, metadata).dense_weights()
