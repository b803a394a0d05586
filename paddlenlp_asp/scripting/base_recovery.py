"""Recovering a pruned base in place, before an adapter trains on it. An adapter is too small to do that."""

import gc
from dataclasses import replace
from pathlib import Path

from paddle.distributed import fleet
from paddlenlp.trainer import set_seed
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase
from paddlenlp.utils.log import logger

from ..integrations.paddlenlp.run_folder import claim_output_dir
from ..pruning.calibration.batches import BATCH_TOKENS
from ..pruning.sparse_model import SparseModel
from ..storage.digest import digest_of_samples
from ..tasks.own_text import FOLDER as OWN_TEXT
from ..tasks.own_text import UNSEEN
from ..tasks.sample_maker import Sample
from ..workflows.recover.run import Recovery
from .default_teacher import fits_with_teacher
from .language_model import LanguageModelArguments

FOLDER = "base_recovery"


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
    if fits_with_teacher(run.args, model, 1, BATCH_TOKENS, is_frozen=False):
        logger.info(f"Recovering the pruned base for {steps:,} steps, before the adapter trains.")
        with claim_output_dir(run.args):
            run.take_student(model, tokenizer, Path(args.output_dir, OWN_TEXT))
            # Calibration has seen the chats, and no later step would seem to gain on those.
            checked = replace(run.teachers_text(), seed=UNSEEN).samples(BATCH_TOKENS) or samples[:1]
            run.take_samples(
                samples, checked, digest_of_samples(samples), BATCH_TOKENS, args.allow_changed_inputs
            )
            run.train(checks_anew=args.allow_changed_inputs)
    else:
        logger.warning("The pruned base is not recovered, because training all of it may not fit in memory.")
    vars(fleet.fleet).update(fleet_state)
    del run
    gc.collect()
    for weight in model.parameters():
        weight.grad = None
    set_seed(args.seed)
