"""Fixes that let the Trainer resume as if it had never stopped.

- On one process, a resumed run repeats the data order of the first epoch.
- A run that has finished in the middle of an epoch takes one more step.
- A checkpoint at the end of an epoch does not get its random state back.
- The last batches of an epoch may not fill an accumulation step. Their gradients go into the next epoch, and
  no checkpoint holds them.
- One process reads only the first shard of a checkpoint of several ranks, and shuffles by another rule.
- Under `split_param`, all tensors are read in full before they are cut: several times the checkpoint's size.
- Restoring the random state fails if the machine sees another number of devices than the one that saved it.
"""

import inspect
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import paddle
from paddle.base.core import GeneratorState
from paddle.io import Dataset, DistributedBatchSampler, RandomSampler
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer import trainer as trainer_module
from paddlenlp.trainer.trainer import TRAINER_STATE_NAME
from paddlenlp.trainer.trainer_utils import has_length
from paddlenlp.trainer.unified_checkpoint import load_save_single_card as single_card
from paddlenlp.trainer.unified_checkpoint import sharding_split_param_utils as split_param_utils
from paddlenlp.trainer.unified_checkpoint import unified_checkpoint
from safetensors import safe_open

from ..files import Json, read_json
from ..runtime.patching import Overlay, replaced, wrapped
from ..runtime.ranks import all_gather_objects
from ..runtime.tensors import on_current_device

_State = dict[str, paddle.Tensor]
_STATES_OF_RANKS = "rng_state_[0-9]*.pth"


def loop_arguments(args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, Any]:
    """Return the arguments of a call of `_inner_training_loop` by name, in their order."""
    call = inspect.signature(Trainer._inner_training_loop).bind(None, *args, **kwargs).arguments
    del call["self"]
    return call


def saved_state(args: TrainingArguments, checkpoint: str | None) -> Json:
    """Return the `TrainerState` with which a run from `checkpoint` goes on, as a dict. It is collective."""
    path = Path(checkpoint or "", TRAINER_STATE_NAME)
    state = {}
    if checkpoint and not args.ignore_load_lr_and_optim and path.is_file():
        state = read_json(path)
    # On machines with disks of their own, only some ranks see the file.
    return {"global_step": 0, "log_history": []} | max(all_gather_objects(state), key=len)


def restore_data_order(trainer: Trainer, checkpoint: str) -> None:
    """Replay the shuffles of the finished epochs. Call it before a resumed run reads a batch."""
    steps_per_epoch, _ = _steps_and_spare_batches(trainer)
    if not steps_per_epoch or not trainer.state.global_step:
        return
    epochs, steps_into_epoch = divmod(trainer.state.global_step, steps_per_epoch)
    if not steps_into_epoch:
        trainer._load_rng_state(checkpoint)
        return
    sampler = getattr(trainer.callback_handler.train_dataloader.batch_sampler, "sampler", None)
    if isinstance(sampler, RandomSampler):
        for _ in range(epochs):
            next(iter(sampler))


def only_spare_batches_remain(trainer: Trainer) -> bool:
    """Return whether the last step was the epoch's last, with batches left that make no further step."""
    steps_per_epoch, spare = _steps_and_spare_batches(trainer)
    return steps_per_epoch > 0 and spare > 0 and trainer.state.global_step % steps_per_epoch == 0


def _steps_and_spare_batches(trainer: Trainer) -> tuple[int, int]:
    """Return an epoch's steps, and the batches left after them. Both are 0 if a resume skips no data."""
    loader = trainer.callback_handler.train_dataloader
    if trainer.args.ignore_data_skip or not has_length(loader):
        return 0, 0
    if trainer.args.enable_auto_parallel:
        # One batch of its loader is a complete step.
        return len(loader), 0
    return divmod(len(loader), trainer.args.gradient_accumulation_steps)


def was_shuffled_by_ranks(args: TrainingArguments, checkpoint: str | None) -> bool:
    """Return whether one process resumes a run of several ranks, and must shuffle as they did."""
    return args.world_size == 1 and checkpoint is not None and any(Path(checkpoint).glob(_STATES_OF_RANKS))


def mark_shuffled_by_ranks(folder: Path) -> None:
    """Make a checkpoint look like one of several ranks, so that its own resume shuffles in the same way."""
    shutil.copy(folder / "rng_state.pth", folder / "rng_state_1.pth")


def sampler_of_ranks(args: TrainingArguments, data: Dataset) -> DistributedBatchSampler:
    """Return a sampler for one process that shuffles as the sampler of several ranks does."""
    return DistributedBatchSampler(
        data,
        args.per_device_train_batch_size,
        num_replicas=1,
        rank=0,
        shuffle=True,
        drop_last=args.dataloader_drop_last,
    )


def loading_all_shards(args: TrainingArguments, checkpoint: str | None) -> ExitStack:
    """Return a context for `train()` in which one process reads every shard of `checkpoint`."""
    stack = ExitStack()
    if args.world_size == 1 and checkpoint:
        stack.enter_context(wrapped(single_card, "load_state_dict", _load_all_shards))
        if not Path(checkpoint, single_card.SAFE_MASTER_WEIGHTS_INDEX_NAME).is_file():
            stack.enter_context(
                wrapped(unified_checkpoint, "load_single_card_optimizer", _masters_from_model)
            )
    return stack


def _masters_from_model(load: Callable[..., _State], *args: object) -> _State:
    """Read the master weights from the model's files, where `skip_save_model_weight` saves them."""
    # Change it only during the load, because saving uses the same constant.
    with replaced(single_card, "SAFE_MASTER_WEIGHTS_INDEX_NAME", single_card.SAFE_WEIGHTS_INDEX_NAME):
        return load(*args)


def _load_all_shards(load: Callable[..., _State], first: str, *args: object) -> _State:
    """Load every file of the index that names the file `first`."""
    path = Path(first)
    indexes = map(read_json, path.parent.glob("*.safetensors.index.json"))
    index = next(index for index in indexes if path.name in index.get("weight_map", {}).values())
    state: _State = {}
    for shard in sorted(set(index["weight_map"].values())):
        state |= load(str(path.parent / shard), *args, ckpt_quant_stage=index.get("ckpt_quant_stage", "O0"))
    return state


@contextmanager
def loading_slices_lazily() -> Iterator[None]:
    """Inside, a resume reads one tensor of the optimizer's state at a time, and keeps this rank's slice."""
    with (
        wrapped(split_param_utils, "load_state_dict", _readers),
        wrapped(split_param_utils, "reshape_params", _read_and_cut),
    ):
        yield


def _readers(
    load: Callable[..., _State],
    path: str,
    actions: object,
    wanted: set[str] | None,
    device: str,
    ckpt_quant_stage: str = "O0",
) -> _State:
    """Return, in place of each tensor of a file, a function that reads it."""
    if ckpt_quant_stage != "O0":
        # Quantized moments can be restored only together.
        return load(path, actions, wanted, device, ckpt_quant_stage)
    files = [Path(path)]
    if wanted is None:
        # With ignore_merge_optimizer no index says which sharding rank's file holds a tensor.
        # This rank's own file comes last, so that it wins.
        of_any_rank = re.sub(r"shard\d+", "shard[0-9]*", files[0].name)
        files = sorted(files[0].parent.glob(of_any_rank)) + files
    readers = {}
    for file in files:
        with safe_open(file, "np") as opened:
            for key in opened.keys():  # noqa: SIM118
                if wanted is None or key in wanted:
                    readers[key] = partial(load, str(file), actions, {key}, "cpu")
    return readers


def _read_and_cut(
    cut: Callable[..., _State],
    state: _State,
    names: dict[str, str],
    shapes: object,
    slices: dict[str, object],
) -> _State:
    """Replace each entry of `state` by this rank's slice of it, and drop those of which it has none."""
    for key in sorted(state):
        value = state.pop(key)
        if names.get(key.partition("/")[0]) in slices:
            full = value() if isinstance(value, partial) else {key: value}
            state[key] = on_current_device(cut(full, names, shapes, slices)[key])
    return state


@contextmanager
def restoring_on_any_devices(args: TrainingArguments, checkpoint: str | None) -> Iterator[None]:
    """Hide the devices from the Trainer's `_load_rng_state` inside, and restore their states afterwards."""
    core = Overlay(paddle.base.core, is_compiled_with_cuda=lambda: False, is_compiled_with_xpu=lambda: False)
    no_plugins = Overlay(paddle, device=Overlay(paddle.device, get_all_custom_device_type=lambda: []))
    restore = partial(_restore_devices, paddle.set_rng_state, args.process_index)
    with (
        replaced(trainer_module, "core", core),
        replaced(trainer_module, "paddle", no_plugins),
        # Fleet's tracker of the tensor-parallel generators holds a state for each device too.
        replaced(paddle, "set_rng_state", restore),
    ):
        yield
    if checkpoint and paddle.get_device() != "cpu":
        restore(_saved_device_states(args, checkpoint))


def _saved_device_states(args: TrainingArguments, checkpoint: str) -> list[GeneratorState]:
    """Return this rank's state for each device that it saw, or none if the number of ranks has changed."""
    if args.world_size == 1:
        path = Path(checkpoint, "rng_state.pth")
        return paddle.load(str(path), return_numpy=True)["cuda"] if path.is_file() else []
    path = Path(checkpoint, f"rng_state_{args.world_size}.pth")
    by_rank: list[list[GeneratorState]] = [[]] * args.world_size
    if args.process_index == 0 and path.is_file():
        by_rank = [states["cuda"] for states in paddle.load(str(path), return_numpy=True)]
    paddle.distributed.broadcast_object_list(by_rank, 0)
    return by_rank[args.process_index]


def _restore_devices(set_states: Callable[..., None], rank: int, saved: list[GeneratorState]) -> None:
    """Restore the state of every device, or only this rank's if the number of devices has changed."""
    states = paddle.get_rng_state()
    if len(saved) == len(states):
        states = saved
    elif saved:
        # The launcher deals out a machine's devices in the order of its ranks.
        device = int(paddle.get_device().partition(":")[2] or 0)
        states[device] = saved[rank % len(saved)]
    set_states(states)
