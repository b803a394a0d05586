"""A Trainer's checks: of its settings before a run, and of the weights of all ranks before a save."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import paddle
from paddle import nn
from paddlenlp.peft import PrefixModelForCausalLM
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
from paddlenlp.transformers import GPTConfig, MistralConfig
from paddlenlp.utils.log import logger

from ...errors import ASPError
from ...lora.masking import adapters_of, base_of
from ...metadata import Metadata, config_of, folder_metadata, model_metadata, set_metadata
from ...models.config import is_stock
from ...parallel.options import check_degrees
from ...pruning.calibration.pipeline import cannot_calibrate, check_calibration_layout
from ...pruning.mask_state import attach_mask
from ...pruning.metadata_checks import saving_as
from ...pruning.sparse_model import SparseModel
from ...runtime.optimizers import is_decorated
from ...training.recipes.base import recipe_for

if TYPE_CHECKING:
    from .sparse_run import SparseRun

# A degree as a flag (`--x_degree 2`, `--x_degree=2`), in JSON (`"x_degree": 2`) or in YAML (`x_degree: 2`).
_DEGREE = re.compile(r'(?:--|"|^)(\w+_degree)[" =:]+(-?\d+)', re.MULTILINE)
# A larger file is data, and no config.
_MOST_CONFIG_BYTES = 1 << 16


def check_erased_degrees(args: TrainingArguments) -> None:
    """Raise if one process was asked for parallel degrees, as `ASPTrainingArguments` does by itself.

    Stock arguments set them to -1 before any callback exists. So they are read again from the command line,
    and from the config file that is its first argument.
    """
    if paddle.distributed.get_world_size() > 1 or hasattr(args, "asp"):
        return
    text = " ".join(sys.argv)
    if len(sys.argv) > 1 and sys.argv[1].endswith((".json", ".yaml", ".yml")):
        config = Path(sys.argv[1])
        if config.is_file() and config.stat().st_size <= _MOST_CONFIG_BYTES:
            text = f"{config.read_text(errors='replace')}\n{text}"
    # The last value counts, so a flag overrides the file.
    degrees = {name: int(value) for name, value in _DEGREE.findall(text)}
    check_degrees({**vars(args), "sharding_degree": -1, **degrees}, processes=1)


def check_supported(args: TrainingArguments, sparse: SparseModel) -> None:
    """Raise if the sparsity settings cannot go with these arguments or with this model."""
    settings = sparse.settings
    if args.enable_auto_parallel and args.to_static:
        raise ASPError("Sparse training does not support to_static with enable_auto_parallel.")
    if settings.distill and args.to_static:
        remedy = "use asp_recipe fixed" if settings.retrains else "turn asp_distill and asp_teacher off"
        raise ASPError(f"Distillation does not support to_static: {remedy}.")
    if settings.distill and settings.distill_on != "data":
        check_second_batch(args, config_of(sparse.model))
    sparse.check_adapters()
    if recipe_for(sparse).latent:
        if args.to_static:
            raise ASPError(f"{settings.recipe} does not support to_static: use asp_recipe fixed.")
        if adapters_of(sparse.model):
            raise ASPError(
                f"{settings.recipe} learns the masks from the weights, which LoRA freezes: use asp_recipe "
                "fixed."
            )
    if isinstance(sparse.model, PrefixModelForCausalLM) and sparse.dense_weights():
        raise ASPError(
            "Prefix tuning saves only the prefix, so the pruned weights would be lost. Prune first, with "
            "`paddlenlp-asp prune`, and tune the saved model."
        )
    # A model that has been pruned first needs no calibration.
    if settings.calibrated and sparse.dense_weights():
        check_can_prune(args, sparse)


def check_second_batch(args: TrainingArguments, config: object) -> None:
    """Raise if a step cannot run the model on a second batch."""
    has_pipeline = args.pipeline_parallel_degree > 1
    is_reentrant = getattr(config, "recompute_use_reentrant", False) or isinstance(config, MistralConfig)
    is_reentrant |= has_pipeline and isinstance(config, GPTConfig)
    # Sharding and a pipeline expect one gradient for each weight.
    if (args.sharding or has_pipeline) and args.recompute and is_reentrant:
        raise ASPError("With a reentrant recompute here, a model cannot also learn from its own text.")
    if has_pipeline and getattr(config, "alibi", False):
        raise ASPError("With ALiBi under a pipeline, a model cannot also learn from its own text.")


def check_can_prune(args: TrainingArguments, sparse: SparseModel) -> None:
    """Raise if a run with these arguments cannot prune a dense model by its method."""
    if not sparse.settings.calibrated:
        return
    if args.to_static:
        raise cannot_calibrate(sparse.settings, "under to_static")
    if not is_stock(base_of(sparse.model)):
        check_calibration_layout(sparse)


def asp_callbacks(trainer: Trainer) -> list[TrainerCallback]:
    """Return the Trainer's instances of `ASPCallback`, of which there should be one or none."""
    return [callback for callback in trainer.callback_handler.callbacks if hasattr(callback, "asp_settings")]


def keeps_pattern(trainer: Trainer) -> bool:
    """Return whether the Trainer has the callback, or was given a decorated optimizer."""
    return bool(asp_callbacks(trainer)) or is_decorated(trainer.optimizer)


def starting_metadata(model: nn.Layer, checkpoint: str | None) -> Metadata | None:
    """Return the record of the weights that a run starts from: the checkpoint's, or else the model's."""
    return folder_metadata(checkpoint) if checkpoint else model_metadata(model)


def warn_if_turning_dense(trainer: Trainer, checkpoint: str | None) -> None:
    """Warn if a sparse model is about to train without masks, and remove its metadata."""
    model = trainer.model
    # Under LoRA the weights are frozen, and their adapters are masked.
    if keeps_pattern(trainer) or adapters_of(model):
        return
    metadata = starting_metadata(model, checkpoint)
    if metadata:
        logger.warning(
            f"The weights are {metadata.settings.pattern} sparse, but asp is off: the model will turn dense. "
            "Set asp to true to keep the pattern."
        )
        for weight in model.parameters():
            attach_mask(weight, None)
    set_metadata(model, None)


@contextmanager
def checked_metadata(model: nn.Layer, run: SparseRun | None, is_final: bool) -> Iterator[Metadata | None]:
    """Have a save write the `asp` key only if the weights have the pattern, and yield that key's value.

    A save `is_final` unless it is a checkpoint.
    """
    of_run = run.metadata() if run else None
    metadata = model_metadata(model) or of_run
    if run and is_final:
        if metadata:
            # A final save has masked a recipe's latent weights.
            metadata = replace(metadata, latent=False)
        else:
            logger.warning("The model is saved dense, because training has not reached asp_start_step.")
    dense = []
    if metadata and not metadata.latent:
        sparse = run.sparse if run and of_run else SparseModel.as_recorded(model, metadata)
        dense = sparse.dense_weights()
    with saving_as(model, dense):
        yield None if dense else metadata
