"""Fixes resuming on one process from a checkpoint of several ranks.

- It reads only the first shard of the weights, the optimizer and the master weights.
- It shuffles by another rule than several ranks do, so the rest of the epoch repeats and skips examples.
"""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from paddle.io import DistributedBatchSampler
from paddlenlp.trainer import TrainingArguments
from paddlenlp.trainer.unified_checkpoint import load_save_single_card as single_card
from paddlenlp.trainer.unified_checkpoint import unified_checkpoint

from ..files import read_json
from .patching import replaced

_STATES_OF_RANKS = "rng_state_[0-9]*.pth"


def loading_all_shards(args: TrainingArguments, checkpoint: str | None) -> ExitStack:
    """Return a context for `train()` in which one process reads every shard of `checkpoint`."""
    stack = ExitStack()
    if args.world_size > 1 or not checkpoint:
        return stack
    folder = Path(checkpoint)
    load = partial(_load_all_shards, single_card.load_state_dict)
    stack.enter_context(replaced(single_card, "load_state_dict", load))
    if not (folder / single_card.SAFE_MASTER_WEIGHTS_INDEX_NAME).is_file():
        # With skip_save_model_weight, the master weights are saved as the model's.
        load = partial(_with_the_models_index, unified_checkpoint.load_single_card_optimizer)
        stack.enter_context(replaced(unified_checkpoint, "load_single_card_optimizer", load))
    return stack


def was_shuffled_by_ranks(args: TrainingArguments, checkpoint: str | None) -> bool:
    return args.world_size == 1 and checkpoint is not None and any(Path(checkpoint).glob(_STATES_OF_RANKS))


def mark_shuffled_by_ranks(folder: Path) -> None:
    """Make a checkpoint look like one of several ranks, so that its own resume shuffles in the same way."""
    shutil.copy(folder / "rng_state.pth", folder / "rng_state_1.pth")


def sampler_of_ranks(args: TrainingArguments, data: Any) -> DistributedBatchSampler:
    size, drop_last = args.per_device_train_batch_size, args.dataloader_drop_last
    return DistributedBatchSampler(data, size, num_replicas=1, rank=0, shuffle=True, drop_last=drop_last)


def _with_the_models_index(load: Callable[..., Any], *args: Any) -> Any:
    # Change it only during the load, because saving uses the same constant.
    with replaced(single_card, "SAFE_MASTER_WEIGHTS_INDEX_NAME", single_card.SAFE_WEIGHTS_INDEX_NAME):
        return load(*args)


def _load_all_shards(load: Callable[..., dict[str, Any]], first: str, *args: Any) -> dict[str, Any]:
    folder, name = Path(first).parent, Path(first).name
    indexes = (read_json(path) for path in folder.glob("*.safetensors.index.json"))
    index = next(index for index in indexes if name in index.get("weight_map", {}).values())
    state = {}
    for shard in sorted(set(index["weight_map"].values())):
        state.update(load(str(folder / shard), *args, ckpt_quant_stage=index.get("ckpt_quant_stage", "O0")))
    return state
