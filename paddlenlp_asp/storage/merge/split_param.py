"""Merging an optimizer's state, which `split_param` cuts into flat slices, one for each sharding rank.

It fixes two faults of PaddleNLP's unified checkpoint:

- It joins the slices of every weight on the device, and holds them all there until the write.
- If a rank's slice of a padded weight is as long as the weight, it takes that for the whole weight. It saves
  shifted values, and the rank that waits for the slice hangs.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.communication.group import Group
from paddle.optimizer import Optimizer
from paddlenlp.trainer import TrainingArguments
from paddlenlp.trainer.unified_checkpoint.utils import generate_base_static_name

from ...parallel.layout import ParamShard
from ...parallel.sharded import layout_of
from ...runtime.ranks import all_gather_objects
from ...runtime.tensors import shaped_view, size_of, snapshot
from .tensor_parallel import Actions, State, merge_unified
from .tensors import FlatShard, merge_shards, on_tensors


@dataclass(frozen=True)
class _SlicedWeight:
    """The shape of a weight, and its slices without their padding, by sharding rank."""

    shape: list[int]
    slices: dict[int, ParamShard]


@dataclass(frozen=True)
class _Unmerged:
    """Stands for a moment or master weight that lies on several ranks, until its file is chosen.

    PaddleNLP chooses the file by `dtype` and `numel()`.
    """

    key: str
    """Its key in the optimizer's state, which is the same on all ranks. PaddleNLP renames it for the file."""
    weight: _SlicedWeight
    dtype: paddle.dtype

    def numel(self) -> np.int64:
        return np.int64(math.prod(self.weight.shape))


@dataclass
class OptimizerMerge:
    """The two steps in which PaddleNLP merges an optimizer's state for one save.

    It calls `gather_slices` under `split_param`, and then `merge_shards` under tensor parallel. If it calls
    both, the slices wait for the second step and go straight to its destination, so that none is copied to
    the host twice. As in PaddleNLP, the sharding rank with a weight's first slice is the owner of its state,
    and saves it.
    """

    _args: TrainingArguments
    _budget: int
    _own_slices: State = field(default_factory=dict)
    _slices_wait: bool = False

    def gather_slices(self, optimizer: Optimizer, quantization: str = "O0") -> tuple[State, State | None]:
        """Return the moments and the master weights that this rank saves. It is collective."""
        options = self._args.unified_checkpoint_config
        self._slices_wait = self._args.tensor_parallel_degree > 1 and "ignore_merge_optimizer" not in options
        weights = _sliced_weights(optimizer)
        state = dict(optimizer.state_dict())
        state.pop("LR_Scheduler", None)
        masters = state.pop("master_weights", None)
        weight_by_key = {key: weights[generate_base_static_name(key)[0]] for key in state}
        moments = self._owned(state, weight_by_key, quantization)
        if masters is None or "remove_master_weight" in options:
            return moments, None
        return moments, self._owned(masters, weights, quantization)

    def merge_shards(self, state: State, actions: Actions, keys_by_rank: list[list[str]]) -> State:
        """Do as `merge_unified`, and also merge what `gather_slices` has left for later."""
        unsliced = {key: value for key, value in state.items() if not isinstance(value, _Unmerged)}
        merged = merge_unified(self._budget, unsliced, actions, keys_by_rank)
        if self._slices_wait:
            destinations = {key: rank for rank, keys in enumerate(keys_by_rank) for key in keys}
            merged |= self._merge_slices(state, destinations, actions)
        return merged

    def _owned(self, state: State, weights: dict[str, _SlicedWeight], quantization: str) -> State:
        """Return the entries of `state` that this rank saves. Those that wait are `_Unmerged`."""
        sharding_group, tensor_group = _parallel_groups()
        owned = {}
        for key, tensor in state.items():
            weight = weights[key]
            is_owner = min(weight.slices) == sharding_group.rank
            if size_of(tensor) == 1:
                # This is a beta power. Quantization takes it for a sign that the moments are here too.
                if is_owner or quantization == "O0":
                    owned[key] = tensor
            elif len(weight.slices) > 1:
                self._own_slices[key] = tensor
                if is_owner:
                    owned[key] = _Unmerged(key, weight, tensor.dtype)
            elif is_owner:
                owned[key] = shaped_view(tensor, weight.shape)
        if not self._slices_wait:
            owned |= self._merge_slices(owned, dict.fromkeys(owned, tensor_group.rank), {})
        return owned

    def _merge_slices(self, state: State, destinations: dict[str, int], actions: Actions) -> State:
        """Merge each `_Unmerged` of `state` on the tensor-parallel rank that `destinations` gives its key.

        Every rank goes through every owner's requests in one order, so no two wait for each other.
        """
        groups = _parallel_groups()
        sharding_group, tensor_group = groups
        requests = [
            (key, value, destinations[key], key.partition("/")[0] in actions)
            for key, value in state.items()
            if isinstance(value, _Unmerged) and key in destinations
        ]
        # grid[sharding rank][tensor-parallel rank] is the global rank.
        grid = all_gather_objects(tensor_group.ranks, sharding_group)
        merged = {}
        for owner, owners_requests in enumerate(all_gather_objects(requests, sharding_group)):
            for key, unmerged, destination, is_split in owners_requests:
                columns = range(tensor_group.nranks) if is_split else [destination]
                shards = [
                    FlatShard(grid[row][column], tp_shard, flat.begin, flat.size)
                    for tp_shard, column in enumerate(columns)
                    for row, flat in unmerged.weight.slices.items()
                ]
                action = on_tensors(actions.get(key.partition("/")[0]))
                own = self._own_slices.get(unmerged.key)
                dst = grid[owner][destination]
                array = merge_shards(own, unmerged.weight.shape, shards, action, dst, groups, self._budget)
                if array is not None:
                    merged[key] = snapshot(array)
        return merged


def _parallel_groups() -> list[Group]:
    """Return this rank's sharding group and its tensor-parallel group."""
    topology = fleet.get_hybrid_communicate_group()
    return [topology.get_sharding_parallel_group(), topology.get_model_parallel_group()]


def _sliced_weights(optimizer: Optimizer) -> dict[str, _SlicedWeight]:
    """Return how each parameter is sliced, by its name. It is collective."""
    layout = layout_of(optimizer)
    parameters = optimizer._inner_opt._parameter_list
    weights = {weight.name: _SlicedWeight(weight.shape, {}) for weight in parameters}
    own_shards = {weight.name: layout.shard(weight) for weight in parameters}
    for rank, shards in enumerate(all_gather_objects(own_shards, _parallel_groups()[0])):
        for name, shard in shards.items():
            if shard.size:
                weights[name].slices[rank] = shard
    return weights
