"""Mends resuming on one process from a checkpoint of several ranks.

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
from paddlenlp.trainer import Trainer
from paddlenlp.trainer.unified_checkpoint import load_save_single_card as single_card
from paddlenlp.trainer.unified_checkpoint import unified_checkpoint

from ..files import read_json
from .patching import replaced, wrap
from .trainer_access import checkpoint_folder

_STATES_OF_RANKS = "rng_state_[0-9]*.pth"


def resuming_on_one_process(trainer: Trainer, checkpoint: str) -> ExitStack:
    """To be held for the length of `train()`."""
    stack = ExitStack()
    if trainer.args.world_size > 1:
        return stack
    folder = Path(checkpoint)
    stack.enter_context(replaced(single_card, "load_state_dict", _whole_loader(single_card.load_state_dict)))
    if not (folder / single_card.SAFE_MASTER_WEIGHTS_INDEX_NAME).is_file():
        # With skip_save_model_weight, the master weights are saved as the model's.
        load = partial(_with_the_models_index, unified_checkpoint.load_single_card_optimizer)
        stack.enter_context(replaced(unified_checkpoint, "load_single_card_optimizer", load))
    stock_sampler = getattr(trainer._get_train_sampler, "__func__", None) is Trainer._get_train_sampler
    if stock_sampler and any(folder.glob(_STATES_OF_RANKS)):
        stack.enter_context(replaced(trainer, "_get_train_sampler", lambda: _sampler_of_ranks(trainer)))
        trainer.asp_shuffles_as_ranks = True
        stack.callback(delattr, trainer, "asp_shuffles_as_ranks")
    return stack


def hand_on_the_shuffle(trainer: Trainer) -> None:
    """Such a run's checkpoints look like those of several ranks, so that its own resume shuffles alike."""

    def save(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if hasattr(trainer, "asp_shuffles_as_ranks"):
            folder = Path(checkpoint_folder(trainer))
            shutil.copy(folder / "rng_state.pth", folder / "rng_state_1.pth")

    wrap(trainer, "_save_checkpoint", save)


def _with_the_models_index(load: Callable[..., Any], *args: Any) -> Any:
    # For the load alone: saving goes by the same name.
    with replaced(single_card, "SAFE_MASTER_WEIGHTS_INDEX_NAME", single_card.SAFE_WEIGHTS_INDEX_NAME):
        return load(*args)


def _sampler_of_ranks(trainer: Trainer) -> DistributedBatchSampler:
    args = trainer.args
    return DistributedBatchSampler(
        trainer.train_dataset, args.per_device_train_batch_size, 1, 0, True, args.dataloader_drop_last
    )


def _whole_loader(load: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    def load_all_shards(first: str, *args: Any) -> dict[str, Any]:
        folder, name = Path(first).parent, Path(first).name
        indexes = (read_json(path) for path in folder.glob("*.safetensors.index.json"))
        index = next(index for index in indexes if name in index.get("weight_map", {}).values())
        state = {}
        for shard in sorted(set(index["weight_map"].values())):
            state.update(
                load(str(folder / shard), *args, ckpt_quant_stage=index.get("ckpt_quant_stage", "O0"))
            )
        return state

    return load_all_shards
