"""The first and last things that a training script does."""

import os
import warnings
from typing import Any

import paddle
from paddlenlp.trainer import Trainer, TrainingArguments, get_last_checkpoint, set_seed
from paddlenlp.utils.log import logger

from ..errors import ASPError, first_few
from ..pruning.prune import without_pattern
from ..pruning.record import recorded_in_model
from ..pruning.selection import select

_GPU_KERNELS = (
    "use_flash_attention",
    "use_fused_rms_norm",
    "use_fused_rope",
    "use_fused_linear",
    "use_fused_dropout_add",
)


def set_up(args: TrainingArguments) -> None:
    """Select the device, seed it, and quieten what would bury the progress lines."""
    logger.set_level("INFO")
    warnings.filterwarnings("ignore", message="(?s).*swiglu.* is deprecated")
    # `gpu` is PaddleNLP's default, and so no choice of the user's.
    if args.device == "gpu" and not paddle.device.cuda.device_count():
        logger.info("There is no GPU: running on the CPU.")
        args.device = "cpu"
    if args.device == "cpu":
        for switch in (name for name in _GPU_KERNELS if getattr(args, name, False)):
            logger.info(f"Turning {switch} off: it has no CPU kernel.")
            setattr(args, switch, False)
    try:
        # On a GPU, this is the one that the launcher gave to this rank.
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
    if dense := without_pattern(selection, settings.pattern):
        raise ASPError(f"Sparsity check failed: not {settings.pattern}: {first_few(dense)}.")
    print(f"Sparsity check passed: all {len(selection.report.pruned)} pruned weights are {settings.pattern}.")
    return {"asp_pattern": str(settings.pattern), "asp_pruned_weights": len(selection.report.pruned)}
