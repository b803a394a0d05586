"""Merging the slices of a `split_param` optimizer's state on the host, within a budget of device memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from ...runtime.ranks import all_gather_objects
from ...runtime.tensors import shaped_view, size_of, snapshot
from .slices import SlicedWeight, parallel_groups, sliced_weights, weight_name
from .tensor_parallel import Actions, State, on_tensors
from .tensors import FlatShard, merge_shards


@dataclass(frozen=True)
class _Unmerged:
    """Stands for a moment or master weight that lies on several ranks, until its file is chosen."""

    key: str
    """Its key in the optimizer's state, which is the same on all ranks."""
    weight: SlicedWeight
    dtype: Any

    def numel(self) -> np.int64:
        return np.int64(math.prod(self.weight.shape))


class SplitMerge:
    """The merge of one save. As in PaddleNLP, the sharding rank with a weight's first slice saves its state.

    With `joins_tensor_parallel` the slices wait for the tensor-parallel merge, and go straight to its
    destination, so that none is copied to the host twice.
    """

    def __init__(self, budget: int, joins_tensor_parallel: bool, saves_masters: bool) -> None:
        self._budget = budget
        self._joins_tensor_parallel = joins_tensor_parallel
        self._saves_masters = saves_masters
        self._own_slices: dict[str, paddle.Tensor] = {}
        self._waiting = False

    def gather(self, optimizer: Any, quantization: str = "O0") -> tuple[State, State | None]:
        """Return the moments and the master weights that this rank saves. It is collective."""
        weights = sliced_weights(optimizer)
        state = dict(optimizer.state_dict())
        state.pop("LR_Scheduler", None)
        masters = state.pop("master_weights", None)
        masters = masters if self._saves_masters else None
        state = self._owned(state, {key: weights[weight_name(key)] for key in state}, quantization)
        owned_masters = self._owned(masters or {}, weights, quantization)
        self._waiting = self._joins_tensor_parallel
        if not self._waiting:
            own_column = parallel_groups()[1].rank
            for saved in (state, owned_masters):
                saved.update(self._merge(saved, dict.fromkeys(saved, own_column), {}))
        return state, None if masters is None else owned_masters

    def around_tensor_parallel_merge(
        self, merge: Callable[..., State], state: State, actions: Actions, keys_by_rank: list[list[str]]
    ) -> State:
        """Merge what `gather` has left for later, and pass the rest of `state` on to `merge`."""
        unsliced = {key: value for key, value in state.items() if not isinstance(value, _Unmerged)}
        merged = merge(unsliced, actions, keys_by_rank)
        if self._waiting:
            destinations = {key: rank for rank, keys in enumerate(keys_by_rank) for key in keys}
            merged |= self._merge(state, destinations, actions)
        return merged

    def _owned(self, state: State, weights: dict[str, SlicedWeight], quantization: str) -> State:
        owned, rank = {}, parallel_groups()[0].rank
        for key, tensor in state.items():
            weight = weights[key]
            is_owner = weight.slices[0].sharding_rank == rank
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
        return owned

    def _merge(self, state: State, destinations: dict[str, int], actions: Actions) -> State:
        """Merge each `_Unmerged` of `state` on the tensor-parallel rank that `destinations` gives its key.

        Every rank goes through every owner's requests in one order, so no two wait for each other.
        """
        sharding, tensor = parallel_groups()
        requests = [
            (key, value.key, value.weight, destinations[key], key.partition("/")[0] in actions)
            for key, value in state.items()
            if isinstance(value, _Unmerged) and key in destinations
        ]
        grid, by_owner = zip(*all_gather_objects((tensor.ranks, requests), sharding), strict=True)
        merged = {}
        for owner, owners_requests in enumerate(by_owner):
            for key, state_key, weight, destination, is_split in owners_requests:
                shards = [
                    FlatShard(grid[flat.sharding_rank][column], tp_shard, flat.begin, flat.size)
                    for tp_shard, column in enumerate(range(tensor.nranks) if is_split else [destination])
                    for flat in weight.slices
                ]
                action = actions.get(key.partition("/")[0])
                action = action and on_tensors(action)
                own, dst = self._own_slices.get(state_key), grid[owner][destination]
                array = merge_shards(own, weight.shape, shards, action, dst, [sharding, tensor], self._budget)
                if array is not None:
                    merged[key] = snapshot(array)
        return merged
