"""Fixes how a unified checkpoint saves and loads the state of a `split_param` optimizer.

- PaddleNLP joins the slices of every weight on the device, and holds them all there until the write.
- If a rank's slice of a padded weight is as long as the weight, PaddleNLP takes it for the whole weight. It
  saves shifted values, and the rank that waits for the slice hangs.
- A resume reads all tensors in full before it cuts them, which takes several times the checkpoint's size.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from paddle.distributed import fleet
from paddlenlp.trainer.unified_checkpoint import sharding_split_param_utils as loaders
from paddlenlp.trainer.unified_checkpoint import unified_checkpoint
from paddlenlp.trainer.unified_checkpoint.utils import generate_base_static_name
from safetensors import safe_open

from ...runtime.patching import replaced
from ...runtime.ranks import all_gather_objects
from ...runtime.tensors import on_current_device, size_of
from .tensor_parallel import State

Load = Callable[..., State]


@dataclass(frozen=True)
class Slice:
    """The `size` elements from `begin` of a flattened weight, on one rank of the sharding group."""

    sharding_rank: int
    begin: int
    size: int


@dataclass(frozen=True)
class SlicedWeight:
    shape: tuple[int, ...]
    slices: list[Slice]


def parallel_groups() -> tuple[Any, Any]:
    """Return this rank's sharding group and its tensor-parallel group."""
    topology = fleet.get_hybrid_communicate_group()
    return topology.get_sharding_parallel_group(), topology.get_model_parallel_group()


def sliced_weights(optimizer: Any) -> dict[str, SlicedWeight]:
    """Return each parameter's slices without their padding, by its name. It is collective."""
    sharding = parallel_groups()[0]
    shapes, own = {}, {}
    for bucket in optimizer._inner_opt._comm_buffer_list:
        for name, view in bucket._sharding_param_grad_view.items():
            shapes[name] = tuple(view._param.shape)
            begin = view._param_begin - view._index
            end = min(view._param_end - view._index, size_of(view._param))
            if begin < end:
                own[name] = Slice(sharding.rank, begin, end - begin)
    by_rank = all_gather_objects(own, sharding)
    return {
        name: SlicedWeight(shape, [slices[name] for slices in by_rank if name in slices])
        for name, shape in shapes.items()
    }


def weight_name(state_key: str) -> str:
    """Return the name of the parameter to which an entry of an optimizer's `state_dict` belongs."""
    return generate_base_static_name(state_key)[0]


@contextmanager
def gathering_with(gather: Callable[..., Any], around_merge: Callable[..., Any]) -> Iterator[None]:
    """Use `gather` for one save. `around_merge` wraps the tensor-parallel merge that follows it."""
    merge = partial(around_merge, unified_checkpoint.merge_tensor_parallel_for_optimizer)
    with (
        replaced(unified_checkpoint, "gather_splited_param_for_optimizer", gather),
        replaced(unified_checkpoint, "merge_tensor_parallel_for_optimizer", merge),
    ):
        yield


@contextmanager
def loading_slices_lazily() -> Iterator[None]:
    with (
        replaced(loaders, "load_state_dict", partial(_lazy, loaders.load_state_dict)),
        replaced(loaders, "reshape_params", partial(_read_and_cut, loaders.reshape_params)),
    ):
        yield


def _lazy(
    load: Load, path: str, actions: Any, wanted: Any, device: str, ckpt_quant_stage: str = "O0"
) -> State:
    """Return, in place of each tensor of a file, a function that reads it."""
    if ckpt_quant_stage != "O0":
        # Quantized moments can be restored only together.
        return load(path, actions, wanted, device, ckpt_quant_stage)
    readers = {}
    # With ignore_merge_optimizer no index says which sharding rank's file holds a tensor.
    for file in [*_of_other_sharding_ranks(path), path] if wanted is None else [path]:
        with safe_open(file, "np") as opened:
            keys = set(opened.keys())
        for key in keys if wanted is None else keys.intersection(wanted):
            readers[key] = partial(load, file, actions, {key}, "cpu")
    return readers


def _of_other_sharding_ranks(path: str) -> list[str]:
    own = Path(path)
    same_but_for_rank = re.sub(r"shard\d+", "shard[0-9]*", own.name)
    return [str(file) for file in sorted(own.parent.glob(same_but_for_rank)) if file != own]


def _read_and_cut(cut: Load, state: State, names: State, shapes: State, slices: State) -> State:
    for key in sorted(state):
        value = state.pop(key)
        if names.get(key.partition("/")[0]) in slices:
            full = value() if isinstance(value, partial) else {key: value}
            state[key] = on_current_device(cut(full, names, shapes, slices)[key])
    return state
