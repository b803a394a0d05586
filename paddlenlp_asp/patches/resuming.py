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
from paddle.io import DistributedBatchSampler
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer import trainer as trainer_module
from paddlenlp.trainer.trainer import TRAINER_STATE_NAME
from paddlenlp.trainer.trainer_utils import has_length
from paddlenlp.trainer.unified_checkpoint import load_save_single_card as single_card
from paddlenlp.trainer.unified_checkpoint import sharding_split_param_utils as split_param_utils
from paddlenlp.trainer.unified_checkpoint import unified_checkpoint
from safetensors import safe_open

from ..files import read_json
from ..runtime.patching import Overlay, replaced, wrapped
from ..runtime.ranks import all_gather_objects
from ..runtime.tensors import on_current_device

_State = dict[str, paddle.Tensor]
_STATES_OF_RANKS = "rng_state_[0-9]*.pth"


def loop_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call of `_inner_training_loop` by name, in their order."""
    call = inspect.signature(Trainer._inner_training_loop).bind(None, *args, **kwargs).arguments
    return {name: value for name, value in call.items() if name != "self"}


def saved_state(args: TrainingArguments, checkpoint: str | None) -> dict[str, Any]:
    """Return the `TrainerState` with which a run from `checkpoint` goes on, as a dict. It is collective."""
    path = Path(checkpoint or "", TRAINER_STATE_NAME)
    resumes = checkpoint and not args.ignore_load_lr_and_optim and path.is_file()
    # On machines with disks of their own, only some ranks see the file.
    states = all_gather_objects(read_json(path) if resumes else {})
    return {"global_step": 0, "log_history": []} | max(states, key=len)


def restore_data_order(trainer: Trainer, checkpoint: str) -> None:
    """Replay the shuffles of the finished epochs. Call it before a resumed run reads a batch."""
    loader = trainer.callback_handler.train_dataloader
    steps = _steps_per_epoch(trainer, loader)
    if not steps or not trainer.state.global_step or trainer.args.ignore_data_skip:
        return
    epochs, steps_into_epoch = divmod(trainer.state.global_step, steps)
    if not steps_into_epoch:
        trainer._load_rng_state(checkpoint)
    elif isinstance(sampler := getattr(loader.batch_sampler, "sampler", None), paddle.io.RandomSampler):
        for _ in range(epochs):
            next(iter(sampler))


def only_spare_batches_remain(trainer: Trainer) -> bool:
    """Return whether the last step was the epoch's last, with batches left that make no further step."""
    loader = trainer.callback_handler.train_dataloader
    steps = _steps_per_epoch(trainer, loader)
    spare = steps and len(loader) % _batches_per_step(trainer)
    return bool(spare) and trainer.state.global_step % steps == 0 and not trainer.args.ignore_data_skip


def _steps_per_epoch(trainer: Trainer, loader: Any) -> int:
    return len(loader) // _batches_per_step(trainer) if has_length(loader) else 0


def _batches_per_step(trainer: Trainer) -> int:
    return 1 if trainer.args.enable_auto_parallel else trainer.args.gradient_accumulation_steps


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


def _saved_device_states(args: TrainingArguments, checkpoint: str) -> list[Any]:
    """Return this rank's state for each device that it saw, or none if the number of ranks has changed."""
    path = Path(checkpoint, f"rng_state_{args.world_size}.pth" if args.world_size > 1 else "rng_state.pth")
    by_rank: list[list[Any]] = [[]] * args.world_size
    if args.process_index == 0 and path.is_file():
        saved = paddle.load(str(path), return_numpy=True)
        by_rank = [states["cuda"] for states in (saved if args.world_size > 1 else [saved])]
    if args.world_size > 1:
        paddle.distributed.broadcast_object_list(by_rank, 0)
    return by_rank[args.process_index]


def _restore_devices(set_states: Callable[..., None], rank: int, saved: list[Any]) -> None:
    states = paddle.get_rng_state()
    if len(saved) == len(states):
        states = saved
    elif saved:
        # The launcher deals out a machine's devices in the order of its ranks.
        states[int(paddle.get_device().partition(":")[2] or 0)] = saved[rank % len(saved)]
    set_states(states)
