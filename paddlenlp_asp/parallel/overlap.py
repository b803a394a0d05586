"""`split_param` overlap: the updated weights travel between ranks while the next forward pass runs.

Under `split_param`, Paddle lays the weights out in flat buckets, and each rank updates one slice of each
bucket. With `enable_stage1_allgather_overlap`, a step goes like this:

1. The optimizer updates this rank's slices. `training/optimizer_hook.py` masks them at once, before they
   leave the rank. `SplitParam` in `sharded.py` tells it which elements those are.
2. `step()` returns, while the other ranks' slices are still those of the step before.
3. In the next forward pass, each layer waits for the all-gather of its own bucket only.

So masking needs no collective and no wait. A mask that went on after `step()` would come too late: the dense
slices would land on top of it. The broadcast overlaps of stages 1 and 2 work alike, with whole weights.

Two things follow, and this file sees to both:

- Whatever reads the weights between steps, such as a save, an evaluation or a prune, must wait for them. It
  calls `Layout.finish_gathers`, which leads to `finish_all_gathers` or `finish_broadcasts`.
- The host must not wait for the device early in a step, or nothing overlaps. So there is no log line at every
  step and no pinned batch, and `use_casual_mask` is advised.
"""

from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext

import paddle
from paddle.io import reader
from paddlenlp.trainer import TrainingArguments
from paddlenlp.utils.log import logger

from ..errors import ASPError
from ..runtime.optimizers import SplitParamOptimizer, WholeWeightOptimizer
from ..runtime.patching import replaced
from .options import ShardingOptions


def check_overlap(options: ShardingOptions, logging_steps: float) -> None:
    """Reject an overlap that cannot run, or that would gain nothing."""
    if options.enable_stage1_allgather_overlap and not options.split_param:
        raise ASPError(
            "enable_stage1_allgather_overlap needs split_param: add it to --sharding_parallel_config."
        )
    if options.enable_stage1_broadcast_overlap and options.split_param:
        raise ASPError(
            "split_param cannot go with enable_stage1_broadcast_overlap: "
            "use enable_stage1_allgather_overlap in --sharding_parallel_config."
        )
    if options.overlaps_forward and logging_steps <= 1:
        raise ASPError("Overlap needs --logging_steps 2 or more, since a log line waits for the device.")


def finish_all_gathers(sharder: SplitParamOptimizer) -> None:
    """Wait until every bucket holds all ranks' slices. It starts those gathers that have not begun."""
    for bucket in sharder._comm_buffer_list:
        if bucket.status == bucket.Status.SHARDED:
            bucket.sync_params()
        elif bucket.status == bucket.Status.SYNCING and bucket.sync_param_task is not None:
            bucket.sync_param_task.wait()
        bucket.status = bucket.Status.READY


def finish_broadcasts(sharder: WholeWeightOptimizer) -> None:
    """Wait until every weight has arrived from the rank that updates it."""
    # The broadcasts' tasks are known only to the forward hooks that wait for them.
    for handle in sharder._forward_pre_hook_remove_helper:
        hooks = handle._hooks_ref()
        if hooks and handle._hook_id in hooks:
            hooks[handle._hook_id](None, None)
    if sharder._broadcast_overlap and paddle.get_device() != "cpu":
        # No hook waits for the weights of a layer that has sublayers.
        paddle.device.synchronize()


def skip_frozen_weights(sharder: SplitParamOptimizer) -> None:
    """Let the overlap pass over frozen weights. It looks up the bucket of each weight, and they have none."""
    sharder.param2bucket = defaultdict(list, sharder.param2bucket)


def without_pinned_memory(args: TrainingArguments) -> AbstractContextManager[None]:
    """With overlap, stop loaders from pinning: copying a pinned batch to a GPU would wait for the gather."""
    if not args.sharding or args.enable_auto_parallel:
        return nullcontext()
    if not ShardingOptions.parse(args.sharding_parallel_config).overlaps_forward:
        return nullcontext()
    if not getattr(args, "use_casual_mask", False):
        logger.info("Set use_casual_mask too: building an attention mask makes the host wait for a GPU.")
    return replaced(reader, "USE_PINNED_MEMORY", False)
