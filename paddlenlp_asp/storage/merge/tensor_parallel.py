"""Merging the state dict of a tensor-parallel model, for each of PaddleNLP's two formats."""

import itertools

import paddle
from paddle.distributed import fleet
from paddlenlp.transformers import PretrainedConfig, PretrainedModel

from ...runtime.tensors import host_copy, size_of, snapshot
from .tensors import Action, merge_tensor, on_tensors

State = dict[str, paddle.Tensor]
Actions = dict[str, Action]
"""The action of each weight that is split, by the weight's name."""


def merge_unified(budget: int, state: State, actions: Actions, keys_by_rank: list[list[str]]) -> State:
    """Merge for a unified checkpoint, and return the tensors that this rank saves. It is collective.

    `keys_by_rank` has the keys that each tensor-parallel rank saves. An optimizer's keys are `weight/state`.
    """
    merged = {}
    for turn in itertools.zip_longest(*keys_by_rank):
        for dst, key in enumerate(turn):
            if key not in state:
                continue
            action = on_tensors(actions.get(key.partition("/")[0]))
            if "/" in key and size_of(state[key]) == 1:
                # A beta power is the same on all ranks.
                action = None
            tensor = _on_host(state[key], action, dst, budget)
            if tensor is not None:
                merged[key] = tensor
    return merged


def merge_on_first_rank(
    budget: int, model_class: type[PretrainedModel], state: State, config: PretrainedConfig
) -> State:
    """Merge for a single file of weights. All ranks but the first get None for each. It is collective."""
    actions = model_class.get_tensor_parallel_convert_actions(config, state.keys(), is_split=False)
    return {key: _on_host(tensor, actions.get(key), 0, budget) for key, tensor in state.items()}


def _on_host(tensor: paddle.Tensor, action: Action | None, dst: int, budget: int) -> paddle.Tensor | None:
    """Return the full tensor on the tensor-parallel rank `dst`. One without an action is not split."""
    group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
    if action:
        array = merge_tensor(tensor, action, group, dst, budget)
        return None if array is None else snapshot(array)
    return host_copy(tensor) if group.rank == dst else None
