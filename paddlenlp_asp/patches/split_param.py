"""Takes over how a `split_param` optimizer's state is gathered for a unified checkpoint.

- PaddleNLP joins the slices of every weight on the device, and holds them all there until the write.
- A rank whose slice of a padded weight happens to be as long as the weight takes it for all of it. It then
  saves shifted values, and the rank that waits for its slice hangs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from paddle.distributed import fleet
from paddlenlp.trainer.unified_checkpoint import unified_checkpoint
from paddlenlp.trainer.unified_checkpoint.utils import generate_base_static_name

from .patching import replaced
from .ranks import all_gather_objects
from .tensors import size_of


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
