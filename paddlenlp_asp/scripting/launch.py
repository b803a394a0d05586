"""The first and last things that a training script does."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import paddle
from paddlenlp.trainer import Trainer, TrainingArguments, set_seed
from paddlenlp.trainer.integrations import INTEGRATION_TO_CALLBACK
from paddlenlp.utils.log import logger

from ..errors import ASPError, explaining, parse_choice, parse_count, parse_number
from ..files import Json
from ..integrations.paddlenlp.pruning_cost import closing_line
from ..integrations.paddlenlp.run_folder import checkpoint_to_resume, claim_output_dir
from ..integrations.paddlenlp.run_verdict import NEXT_STEP
from ..metadata import model_metadata
from ..patches.kernels import GPU_KERNELS
from ..patches.slow_kernels import avoiding_slow_kernels
from ..pruning.sparse_model import SparseModel
from ..runtime.ranks import all_gather_objects
from ..runtime.speed import keep_freed_memory, use_all_cores, without_views


def set_up(args: TrainingArguments) -> None:
    """Check the arguments, select the device, seed it, and quieten what would bury the progress lines.

    Args:
        args: The run's arguments. Without a GPU, its device becomes the CPU, and GPU kernels are turned off.
    """
    # PaddleNLP accepts these mistakes at first, and fails on them later.
    for name in ("learning_rate", "weight_decay"):
        parse_number(name, getattr(args, name), least=0)
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
        parse_count(name, getattr(args, name))
    for path in (Path(args.output_dir), *Path(args.output_dir).parents):
        if path.is_file():
            raise ASPError(f"output_dir must be a folder, but {path} is a file.")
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
    with explaining(f"Cannot use the device {args.device!r}", ValueError):
        # On a GPU, this is the one that the launcher gave to this rank.
        paddle.set_device(args.device)
    set_seed(args.seed)


@contextmanager
def running(args: TrainingArguments) -> Iterator[str | None]:
    """Call `set_up`, and if the run trains, keep other runs out of `output_dir` inside a `with` block.

    On a CPU, it also makes Paddle and the allocator faster. Load the model inside the block.

    Args:
        args: The run's arguments.

    Returns:
        A context manager, which gives the checkpoint to resume from, or None.
    """
    set_up(args)
    keep_freed_memory()
    use_all_cores()
    with without_views(args.enable_auto_parallel or args.world_size > 1), avoiding_slow_kernels():
        if args.do_train:
            with claim_output_dir(args):
                yield checkpoint_to_resume(args)
        else:
            yield None


def model_to_evaluate(args: TrainingArguments) -> str | None:
    """Find the model for a run without `do_train`.

    Args:
        args: The run's arguments.

    Returns:
        `resume_from_checkpoint`, or else the finished model in `output_dir`, or else its last checkpoint.
        It is None if there is none of them.
    """
    is_finished = any(Path(args.output_dir, name).is_file() for name in ("config.json", "lora_config.json"))
    if any(all_gather_objects(is_finished)) and not args.resume_from_checkpoint:
        return args.output_dir
    return checkpoint_to_resume(args)


def report_sparsity(trainer: Trainer) -> Json:
    """Check that the weights have their pattern, and print that and the verdict on the run.

    Args:
        trainer: A Trainer that has trained or evaluated.

    Returns:
        Both results as metrics, whose names start with `asp_`. They are empty for a dense model.
    """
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
