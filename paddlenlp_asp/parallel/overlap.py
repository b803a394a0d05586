"""`split_param` overlap."""

from contextlib import AbstractContextManager, nullcontext

from paddle.io import reader
from paddlenlp.trainer import TrainingArguments
from paddlenlp.utils.log import logger

from ..runtime.patching import replaced
from .options import ShardingOptions


def without_pinned_memory(args: TrainingArguments) -> AbstractContextManager[None]:
    """With overlap, stop loaders from pinning: copying a pinned batch to a GPU would wait for the gather."""
    if not args.sharding or args.enable_auto_parallel:
        return nullcontext()
    options = getattr(args, "sharding_options", None) or ShardingOptions.parse(args.sharding_parallel_config)
    if not options.overlaps_forward:
        return nullcontext()
    if not getattr(args, "use_casual_mask", False):
        logger.info("Set use_casual_mask too: building an attention mask makes the host wait for a GPU.")
    return replaced(reader, "USE_PINNED_MEMORY", False)
