"""The first and last things that a training script does."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import paddle
from paddlenlp.trainer import Trainer, TrainingArguments, set_seed
from paddlenlp.trainer.integrations import INTEGRATION_TO_CALLBACK
from paddlenlp.utils.log import logger

from ..errors import ASPError, parse_choice
from ..integrations.paddlenlp.pruning_cost import closing_line
from ..integrations.paddlenlp.run_folder import checkpoint_to_resume, claim_output_dir
from ..integrations.paddlenlp.run_verdict import NEXT_STEP
from ..metadata import model_metadata
from ..patches.kernels import GPU_KERNELS
from ..pruning.sparse_model import SparseModel


def set_up(args: TrainingArguments) -> None:
    """Check the arguments, select the device, seed it, and quieten what would bury the progress lines."""
    # PaddleNLP accepts these mistakes at first, and fails on them later.
    sizes = ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")
    for name, bound in ({"learning_rate": 0, "weight_decay": 0} | dict.fromkeys(sizes, 1)).items():
        if getattr(args, name) < bound:
            raise ASPError(f"{name} must be at least {bound}, not {getattr(args, name)}.")
    if file := next(filter(Path.is_file, (output := Path(args.output_dir), *output.parents)), None):
        raise ASPError(f"output_dir must be a folder, but {file} is a file.")
    for reporter in args.report_to:
        parse_choice(["none", *INTEGRATION_TO_CALLBACK], "report_to", reporter)
    logger.set_level("INFO")
    warnings.filterwarnings("ignore", message="(?s).*swiglu.* is deprecated")
    # `gpu` is PaddleNLP's default, and so no choice of the user's.
    if args.device == "gpu" and not paddle.device.cuda.device_count():
        logger.info("There is no GPU: running on the CPU.")
        args.device = "cpu"
    if args.device == "cpu":
        for switch in GPU_KERNELS:
            if getattr(args, switch, False):
                logger.info(f"Turning {switch} off: it has no CPU kernel.")
                setattr(args, switch, False)
    try:
        # On a GPU, this is the one that the launcher gave to this rank.
        paddle.set_device(args.device)
    except ValueError as error:
        raise ASPError(f"Cannot use the device {args.device!r}: {error}") from None
    set_seed(args.seed)


@contextmanager
def running(args: TrainingArguments) -> Iterator[str | None]:
    """Set up, claim `output_dir` if the run trains, and yield the checkpoint to resume, if any."""
    set_up(args)
    with claim_output_dir(args) if args.do_train else nullcontext():
        yield checkpoint_to_resume(args) if args.do_train else None


def model_to_evaluate(args: TrainingArguments) -> str | None:
    """Return the model for a run without `do_train`: `resume_from_checkpoint`, or the last one saved."""
    final = (
        any(Path(args.output_dir, name).is_file() for name in ("config.json", "lora_config.json"))
        and not args.resume_from_checkpoint
    )
    return args.output_dir if final else checkpoint_to_resume(args)


def report_sparsity(trainer: Trainer) -> dict[str, Any]:
    """Check the weights themselves, print that and the verdict on the run, and return both as metrics."""
    metadata = model_metadata(trainer.model)
    if metadata is None:
        cause = "only training prunes a dense model" if getattr(trainer.args, "asp", False) else "asp is off"
        print(f"No sparsity check: {cause}.")
        return {}
    sparse = SparseModel.as_recorded(trainer.model, metadata)
    run = getattr(trainer, "asp_run", None)
    losses = run.losses if run else {}
    print(closing_line(sparse, losses))
    results = {"asp_pattern": str(sparse.pattern), "asp_pruned_weights": len(sparse.report.pruned), **losses}
    if run and run.verdict:
        print(run.verdict.describe(NEXT_STEP))
        results |= {"asp_verdict": run.verdict.sentence(), "asp_clearly_worse": run.verdict.is_clearly_worse}
        for score in run.verdict.scores:
            results |= {f"asp_dense_{score.metric}": score.dense, f"asp_final_{score.metric}": score.pruned}
    return results
