"""The first and last things that a training script does."""

import os
import warnings
from typing import Any

import paddle
from paddlenlp.trainer import Trainer, TrainingArguments, get_last_checkpoint, set_seed
from paddlenlp.utils.log import logger

from ..errors import ASPError, first_few
from ..masks.weights import has_pattern
from ..pruning.prune import settled_layout
from ..pruning.record import recorded_in_model
from ..pruning.selection import select


def set_up(args: TrainingArguments) -> None:
    """Select the device, seed it, and quieten what would bury the progress lines."""
    logger.set_level("INFO")
    warnings.filterwarnings("ignore", message="(?s).*swiglu.* is deprecated")
    # `gpu` is PaddleNLP's default, and so no choice of the user's.
    if args.device == "gpu" and not paddle.device.cuda.device_count():
        logger.info("There is no GPU: running on the CPU.")
        args.device = "cpu"
    try:
        paddle.set_device(args.device)
    except ValueError as error:
        raise ASPError(f"Cannot use the device {args.device!r}: {error}") from None
    set_seed(args.seed)


def checkpoint_to_resume(args: TrainingArguments) -> str | None:
    """`resume_from_checkpoint`, else the last one in `output_dir` unless `overwrite_output_dir` is set."""
    if args.resume_from_checkpoint:
        if not os.path.isdir(args.resume_from_checkpoint):
            raise ASPError(f"resume_from_checkpoint is not a folder: {args.resume_from_checkpoint}")
        return args.resume_from_checkpoint
    if args.overwrite_output_dir or not os.path.isdir(args.output_dir):
        return None
    if last := get_last_checkpoint(args.output_dir):
        logger.info(
            f"Resuming from {last}. To start again, pass --overwrite_output_dir or another --output_dir."
        )
    return last


def report_sparsity(trainer: Trainer) -> dict[str, Any]:
    """Check the weights themselves, print the verdict, and return it as metrics."""
    settings = recorded_in_model(trainer.model)
    if settings is None:
        if getattr(trainer.args, "asp", False):
            raise ASPError(
                "asp is true, but the model was never pruned: it needs do_train or asp_start_step 0."
            )
        print("Sparsity check: the model is dense (asp is off).")
        return {}
    selection = select(trainer.model, settings)
    layout = settled_layout(selection)
    dense = [
        one.name
        for one in selection.chosen
        if not has_pattern(layout.whole(one.weight), settings.pattern, one.axis)
    ]
    if dense:
        raise ASPError(f"Sparsity check failed: not {settings.pattern}: {first_few(dense)}.")
    print(f"Sparsity check passed: all {len(selection.report.pruned)} pruned weights are {settings.pattern}.")
    return {"asp_pattern": str(settings.pattern), "asp_pruned_weights": len(selection.report.pruned)}
