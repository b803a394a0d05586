"""The stages that all ranks share under Paddle's launcher. The first rank does the rest, and gives orders."""

from collections.abc import Callable
from dataclasses import replace
from glob import escape
from pathlib import Path

import paddle
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from ...errors import ASPError
from ...models.offloaded import load_offloaded
from ...pruning.prune import prune_offloaded
from ...pruning.sparse_model import SparseModel
from ...runtime.ranks import rank_and_count, wait_for_first_rank
from ...training.memory import bytes_for_weights, share_of_memory
from ..options import Dtype
from ..recover import recover
from .job import STEP_TOKENS, Job

# The rest is for the activations.
_SHARE_FOR_WEIGHTS = 0.8


def order(stage: Callable[..., object] | None, *arguments: object) -> None:
    """Have the other ranks call `stage(job, *arguments)`, as the first must too. None ends them."""
    wait_for_first_rank((stage, arguments))


def follow_orders(job: Job) -> None:
    """Do on another rank what the first one orders."""
    while True:
        stage, arguments = wait_for_first_rank((None, ()))
        if stage is None:
            return
        stage(job, *arguments)


def pruned_model(job: Job, dense_layers: list[str]) -> tuple[SparseModel, PretrainedTokenizerBase | None]:
    """Load the dense model again, and prune all but its `dense_layers`."""
    network, tokenizer = load_offloaded(job.model)
    exclude = (*job.sparse.settings.exclude, *map(escape, dense_layers))
    settings = replace(job.sparse.settings, exclude=exclude, calibration_samples=job.data.num_samples)
    sparse = SparseModel(network, settings.with_method_for(trained=True))
    prune_offloaded(sparse, job.calibration, job.journal, job.own_text.samples)
    return sparse, tokenizer


def recover_model(job: Job, model: Path, folder: Path, steps: int) -> None:
    """Recover the pruned `model` into `folder`, with the optimizer split over the ranks."""
    recover(
        model,
        teacher=job.model,
        train_file=job.training_text,
        output_dir=folder,
        max_steps=steps,
        max_seq_length=job.data.max_seq_length,
        batch_tokens=STEP_TOKENS,
        sharding="stage1" if rank_and_count()[1] > 1 else None,
        dtype=recovery_dtype(job),
    )


def recovery_dtype(job: Job) -> Dtype:
    """Return the most precise type in which a recovery fits, or raise if there is none. It is collective."""
    widths: dict[Dtype, int] = {"float32": 4}
    if paddle.get_device() != "cpu":
        widths["bfloat16"] = 2
    for dtype, width in widths.items():
        needed = bytes_for_weights(job.network, width, width, rank_and_count()[1])
        if share_of_memory(needed) <= _SHARE_FOR_WEIGHTS:
            return dtype
    raise ASPError(
        f"Recovering {job.model} does not fit: each process would need about "
        f"{needed / _SHARE_FOR_WEIGHTS / 2**30:,.1f} GiB. Start compress on more GPUs, by Paddle's launcher, "
        "or use `prune`, which needs room for only one block."
    )
