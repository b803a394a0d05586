"""Recovering a pruned base in place, before an adapter trains on it. An adapter is too small to do that."""

import gc
from dataclasses import replace
from pathlib import Path

from paddle.distributed import fleet
from paddlenlp.trainer import set_seed
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase
from paddlenlp.utils.log import logger

from ..integrations.paddlenlp.run_folder import claim_output_dir
from ..masks.arrays import to_host, widen
from ..pruning.calibration.batches import BATCH_TOKENS
from ..pruning.sparse_model import SparseModel
from ..runtime.tensors import as_tensor, overwrite
from ..storage.digest import digest_of, digest_of_samples
from ..tasks.own_text import OWN_TEXT_FOLDER, UNSEEN
from ..tasks.sample_maker import Sample
from ..workflows.recover.run import Recovery
from .default_teacher import fits_with_teacher
from .language_model import LanguageModelArguments

FOLDER = "base_recovery"
OWN_SHARE = 3 / 4
"""Most steps are on the teacher's text, because the adapter learns the user's afterwards."""


def recover_base(
    sparse: SparseModel,
    tokenizer: PretrainedTokenizerBase,
    dense: str,
    samples: list[Sample],
    args: LanguageModelArguments,
    steps: int,
) -> None:
    """Distil the pruned model from the `dense` one, on that one's text and the `samples`. It is collective.

    A run that is stopped goes on from its last check.
    """
    model = sparse.model
    # New arguments give fleet a new strategy, and the adapter's Trainer needs that of its own.
    fleet_state = vars(fleet.fleet).copy()
    run = Recovery(
        dense,
        dense,
        Path(args.output_dir, FOLDER),
        sparse.settings.pattern_settings(),
        model.config.dtype,
        max_steps=steps,
        save_steps=0,
        learning_rate=0,
        # The later stages would leave the weights in pieces.
        sharding="stage1" if args.sharding else "",
        sharding_parallel_degree=args.sharding_parallel_degree,
        tensor_parallel_degree=args.tensor_parallel_degree,
        recompute=args.recompute,
        overwrite_output_dir=args.overwrite_output_dir,
        disable_tqdm=args.disable_tqdm,
    )
    run.teachers_share = OWN_SHARE
    length = max(BATCH_TOKENS, *(len(sample["input_ids"]) for sample in samples))
    if fits_with_teacher(run.args, model, 1, length, is_frozen=False):
        logger.info(f"Recovering the pruned base for {steps:,} steps, before the adapter trains.")
        with claim_output_dir(run.args):
            run.take_student(model, tokenizer, Path(args.output_dir, OWN_TEXT_FOLDER))
            _train(run, sparse, samples, args.allow_changed_inputs)
    else:
        logger.warning("The pruned base is not recovered, because training all of it may not fit in memory.")
    vars(fleet.fleet).update(fleet_state)
    del run
    gc.collect()
    for weight in model.parameters():
        weight.grad = None
    set_seed(args.seed)


def _train(run: Recovery, sparse: SparseModel, samples: list[Sample], allow_changes: bool) -> None:
    """Train, and put the pruned weights back if no check is better than they were."""
    pruned = {chosen.weight: to_host(chosen.weight, copy=True) for chosen in sparse.chosen}
    # Calibration has seen the chats, and no later step would seem to gain on those.
    checked = replace(run.teachers_text(), seed=UNSEEN).samples(BATCH_TOKENS) or samples[:1]
    digest = digest_of([digest_of_samples(samples), repr(sparse.settings)])
    run.take_samples(samples, checked, digest, BATCH_TOKENS, allow_changes)
    first, *later = run.train(checks_anew=allow_changes)
    if not any(distance < first for distance in later):
        logger.warning("The recovery gave no better base, so it stays as it was pruned.")
        for weight, values in pruned.items():
            overwrite(weight, as_tensor(widen(values)))
