"""Which shard of a weight this rank updates, and where that shard and its master copy live."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import paddle
from paddle.optimizer import Optimizer

from ..runtime import optimizers
from ..runtime.tensors import flat_view, local, moved_to, overwrite, size_of, temporarily_on
from .mesh import Bounds, is_on_this_rank, shard_bounds, slice_mask

Copies = list[tuple[paddle.Tensor, paddle.Tensor | None]]
"""A flat view of each copy of a shard, with the part of the mask that fits it."""


@dataclass(frozen=True)
class ParamShard:
    """The `size` elements from `begin` of a flattened weight, which this rank updates.

    The optimizer knows them as the elements from `offset` of the tensor named `holder`. If `repeated` is
    set, every rank of the sharding group updates them.
    """

    begin: int
    size: int
    holder: str
    offset: int = 0
    repeated: bool = False
    bounds: Bounds = ()
    """For a distributed tensor, the bounds of this rank's block."""


@dataclass
class Layout:
    """The layout without sharding, in which this rank updates all that it holds of every weight."""

    _optimizer: Optimizer | None

    @cached_property
    def _updaters(self) -> list[Optimizer]:
        return optimizers.updaters(self._optimizer)

    def shard(self, weight: paddle.Tensor) -> ParamShard:
        """Return the part of `weight` that this rank updates, which may be empty."""
        if not is_on_this_rank(weight):
            return EMPTY_SHARD
        return ParamShard(0, size_of(local(weight)), weight.name, bounds=shard_bounds(weight))

    def full(self, weight: paddle.Tensor) -> paddle.Tensor:
        """Return the weight as its layer sees it on this rank. It is collective. Do not keep the result."""
        return local(weight)

    def stored(self, weight: paddle.Tensor) -> tuple[paddle.Tensor, int]:
        """Return a writable flat view of all that this rank stores of the weight, and its start in `full`."""
        return flat_view(local(weight)), 0

    def values(self, weight: paddle.Tensor, shard: ParamShard) -> paddle.Tensor:
        """Return a writable flat view of `shard`."""
        return flat_view(local(weight), shard.begin, shard.size)

    @contextmanager
    def writing(
        self, weight: paddle.Tensor, shard: ParamShard, keep: paddle.Tensor | None
    ) -> Iterator[Copies]:
        """Yield flat views of `shard` in the weight and then in its fp32 masters, each with its mask.

        `offload_optim` keeps masters in pinned memory between steps, where a write through a view is lost.
        They are therefore moved to the weight's device inside, and back afterwards.
        """
        found = (optimizers.master_weight(updater, shard.holder) for updater in self._updaters)
        masters = [master for master in found if master is not None]
        if not shard.size:
            yield []
        elif shard.bounds:
            # Sharding places a master weight, and during an update the weight too, more finely than the mask.
            yield [
                (flat_view(local(copy)), slice_mask(keep, shard.bounds, shard_bounds(copy)))
                for copy in (weight, *masters)
            ]
        else:
            values = self.values(weight, shard)
            with temporarily_on(masters, values.place):
                views = [flat_view(master, shard.offset, shard.size) for master in masters]
                yield [(view, keep) for view in (values, *views)]

    def update(
        self, weight: paddle.Tensor, shard: ParamShard, keep: paddle.Tensor, edit: Callable[..., None]
    ) -> None:
        """Call `edit(view, mask)` on `shard` in the weight and in its fp32 masters."""
        with self.writing(weight, shard, keep) as copies:
            for view, mask in copies:
                edit(view, mask)

    def write(self, weight: paddle.Tensor, values: paddle.Tensor) -> None:
        """Put `values`, of the shape that `full` gives, in this rank's part of the weight and its masters."""
        flat = values.flatten()
        stored, begin = self.stored(weight)
        size = size_of(stored)
        if size:
            overwrite(stored, moved_to(flat[begin : begin + size], stored.place))
        shard = self.shard(weight)
        with self.writing(weight, shard, flat[shard.begin : shard.begin + shard.size]) as copies:
            for master, part in copies[1:]:
                overwrite(master, moved_to(part, master.place))

    def finish_gathers(self) -> None:
        """Wait until every weight on this rank holds the last update. `overlap.py` tells why."""

    def broadcast_shards(self, weights: list[paddle.Tensor]) -> None:
        """Send this rank's shards of `weights` to the ranks that hold copies. It is collective."""


EMPTY_SHARD = ParamShard(0, 0, "")
