"""Takes over the three places where PaddleNLP merges tensor-parallel weights.

Each gathers a full tensor on one device. Its remedy for large ones starts at a fixed 5 GiB, always takes
four chunks, fails on 1-D tensors, and needs three times the tensor on the host.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.distributed import fleet
from paddlenlp.trainer.unified_checkpoint import unified_checkpoint
from paddlenlp.transformers import PretrainedModel, conversion_utils

from ...runtime.patching import replaced
from ...runtime.tensors import host_copy, size_of, snapshot

State = dict[str, Any]
Action = Callable[[list[Any]], Any]
Actions = dict[str, Action]
Merge = Callable[[paddle.Tensor, Action, Any, int], np.ndarray | None]
"""A merge takes a tensor, its action, the group and the destination's rank in it."""

_STOCK_ACTION = conversion_utils.get_tensor_parallel_merge_func(1, 0).__code__


def concatenation_of(action: Action) -> tuple[int, int] | None:
    """If `action` only concatenates, return the axis and how many weights are fused along it."""
    options: dict[str, Any] = {}
    if isinstance(action, functools.partial) and not action.args:
        options, action = action.keywords, action.func
    if getattr(action, "__code__", None) is not _STOCK_ACTION:
        return None
    if options.get("transpose") or options.get("is_old_qkv"):
        return None
    fused = 2 if options.get("is_naive_2fuse") else 3 if options.get("is_naive_3fuse") else 1
    return -1 if options.get("is_column", True) else 0, fused


@contextmanager
def merging_with(merge: Merge, model: nn.Layer) -> Iterator[None]:
    """Use `merge` for the length of one save, so that other Trainers and models keep PaddleNLP's own."""
    with ExitStack() as stack:
        for name in ("merge_tensor_parallel_with_shard", "merge_tensor_parallel_for_optimizer"):
            stack.enter_context(replaced(unified_checkpoint, name, functools.partial(_merge_unified, merge)))
        for layer in model.sublayers(include_self=True):
            if isinstance(layer, PretrainedModel) and _has_stock_merge(layer):
                vars(layer)["merge_tensor_parallel"] = functools.partial(_merge_on_rank_0, merge, layer)
                stack.callback(vars(layer).pop, "merge_tensor_parallel")
        yield


def _has_stock_merge(model: PretrainedModel) -> bool:
    stock = conversion_utils.ConversionMixin.merge_tensor_parallel.__func__
    return getattr(model.merge_tensor_parallel, "__func__", None) is stock


def _merge_unified(merge: Merge, state: State, actions: Actions, keys_by_rank: list[list[str]]) -> State:
    """Merge for a unified checkpoint, where each rank saves some keys. An optimizer's are `weight/state`."""
    group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
    merged = {}
    for turn in itertools.zip_longest(*keys_by_rank):
        for dst, key in enumerate(turn):
            if key in state:
                weight, _, kind = key.partition("/")
                action = None if kind and size_of(state[key]) == 1 else actions.get(weight)
                tensor = _on_host(merge, state[key], action and on_tensors(action), group, dst)
                if tensor is not None:
                    merged[key] = tensor
    return merged


def on_tensors(action: Action) -> Action:
    """Give `action` tensors and not arrays, as unified checkpoints do. It matters for work in bf16."""
    return action if concatenation_of(action) else lambda tp_shards: action(list(map(snapshot, tp_shards)))


def _merge_on_rank_0(merge: Merge, model: PretrainedModel, state: State, config: Any) -> State:
    group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
    actions = model.get_tensor_parallel_convert_actions(config, state.keys(), is_split=False)
    return {key: _on_host(merge, tensor, actions.get(key), group, 0) for key, tensor in state.items()}


def _on_host(
    merge: Merge, tensor: paddle.Tensor, action: Action | None, group: Any, dst: int
) -> paddle.Tensor | None:
    if action:
        array = merge(tensor, action, group, dst)
        return None if array is None else snapshot(array)
    return host_copy(tensor) if group.rank == dst else None
