"""With overlap, an update reaches a rank only in its next forward pass. Other readers must wait for it."""

from collections.abc import Callable
from typing import Any

from paddle.io import reader
from paddlenlp.trainer import Trainer
from paddlenlp.utils.log import logger

from ..parallel.options import ShardingOptions
from ..parallel.sharded import layout_of
from ..upstream.patching import replaced, run_before, wrap


def guard_overlap(trainer: Trainer) -> None:
    def finish_gathers() -> None:
        layout_of(trainer.optimizer).finish_gathers()

    def finish_if_last_epoch() -> None:
        # The best model is loaded before on_train_end, and a late gather would land on it.
        if trainer.control.should_training_stop or trainer.args.load_best_model_at_end:
            finish_gathers()

    for reads_weights in ("save_model", "evaluation_loop"):
        run_before(trainer, reads_weights, finish_gathers)
    run_before(trainer.callback_handler, "on_epoch_end", finish_if_last_epoch)
    run_before(trainer.callback_handler, "on_train_end", finish_gathers)

    args = trainer.args
    if not trainer.sharding or args.enable_auto_parallel:
        return
    options = getattr(args, "sharding_options", None) or ShardingOptions.parse(args.sharding_parallel_config)
    if options.overlaps_forward:
        wrap(trainer, "get_train_dataloader", _without_pinned_memory)
        if not getattr(args, "use_casual_mask", False):
            logger.info("Set use_casual_mask too: building an attention mask makes the host wait for a GPU.")


def _without_pinned_memory(build: Callable[[], Any]) -> Any:
    """Copying a pinned batch to a GPU waits for the device, and so for the gather."""
    with replaced(reader, "USE_PINNED_MEMORY", False):
        return build()
