"""Mends saving a `split_param` optimizer as a unified checkpoint.

A rank whose slice of a padded weight happens to be as long as the weight takes it for the whole. It then
saves shifted values, and the rank that waits for its slice hangs.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from paddle import distributed
from paddle.distributed import fleet
from paddlenlp.trainer.unified_checkpoint import sharding_split_param_utils, unified_checkpoint

from .patching import replaced
from .ranks import from_all_ranks
from .tensors import size_of


def joining_every_slice() -> AbstractContextManager[None]:
    gather = unified_checkpoint.gather_splited_param_for_optimizer

    def gather_all(optimizer: Any, *args: Any) -> Any:
        merge = _completing(sharding_split_param_utils.merge_splited_param, _holders(optimizer))
        with replaced(sharding_split_param_utils, "merge_splited_param", merge):
            return gather(optimizer, *args)

    return replaced(unified_checkpoint, "gather_splited_param_for_optimizer", gather_all)


def _holders(optimizer: Any) -> dict[str, list[tuple[int, int, int]]]:
    """For each weight of which this rank has a slice, all ranks' `(rank, begin, end)`."""
    own = {
        name: (distributed.get_rank(), view._param_begin, view._param_end)
        for bucket in optimizer._inner_opt._comm_buffer_list
        for name, view in bucket._sharding_param_grad_view.items()
        if view.has_effective_slice_param
    }
    everyones = from_all_ranks(own, fleet.get_hybrid_communicate_group().get_sharding_parallel_group())
    return {name: [slices[name] for slices in everyones if name in slices] for name in own}


def _completing(merge: Callable[..., Any], holders: dict[str, list[tuple[int, int, int]]]) -> Any:
    def complete(
        state: dict[str, Any], _partial: Any, shapes: Any, _send: Any, _receive: Any, *args: Any
    ) -> Any:
        state.update({key: tensor.reshape([-1]) for key, tensor in state.items() if size_of(tensor) > 1})
        receivers = {name: slices[0][0] for name, slices in holders.items()}
        padded_or_cut = [name for name, slices in holders.items() if _lengths(slices) != [shapes[name][1]]]
        return merge(state, padded_or_cut, shapes, holders, receivers, *args)

    return complete


def _lengths(slices: list[tuple[int, int, int]]) -> list[int]:
    return [end - begin for _, begin, end in slices]
