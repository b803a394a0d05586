"""Which part of a weight this rank updates, and where that part and its master copy live."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import paddle

from ..patches import optimizers
from ..patches.tensors import flat_view, local, move_in_place, size_of
from .mesh import Bounds, is_on_this_rank, shard_bounds, slice_mask


@dataclass(frozen=True)
class ParamShard:
    """`size` elements of a flattened weight from `begin`.

    The optimizer knows them as the elements from `offset` of the tensor named `holder`. `repeated` says
    that every rank of a sharding group updates them.
    """

    begin: int
    size: int
    holder: str
    offset: int = 0
    repeated: bool = False
    bounds: Bounds = ()
    """Of a distributed tensor, the block that stands for the weight."""


class Layout:
    """This rank updates all that it holds of every weight."""

    def __init__(self, optimizer: Any = None) -> None:
        self._updaters = optimizers.updaters(optimizer)

    def shard(self, weight: paddle.Tensor) -> ParamShard:
        return (
            ParamShard(0, size_of(local(weight)), weight.name, bounds=shard_bounds(weight))
            if is_on_this_rank(weight)
            else EMPTY_SHARD
        )

    def full(self, weight: paddle.Tensor) -> paddle.Tensor:
        """The weight as its layer sees it on this rank. Every rank must ask, and must not keep it."""
        return local(weight)

    def stored(self, weight: paddle.Tensor) -> tuple[paddle.Tensor, int]:
        """A writable flat view of all that this rank keeps of the weight, and its start in `full`."""
        return flat_view(local(weight)), 0

    def values(self, weight: paddle.Tensor, shard: ParamShard) -> paddle.Tensor:
        """A writable flat view of `shard`."""
        return flat_view(local(weight), shard.begin, shard.size)

    def masters(self, shard: ParamShard) -> list[paddle.Tensor]:
        found = (optimizers.master_weight(updater, shard.holder) for updater in self._updaters)
        return [master for master in found if master is not None and shard.size]

    def copies(self, weight: paddle.Tensor, shard: ParamShard, keep: Any) -> list[tuple[paddle.Tensor, Any]]:
        """Flat views of `shard` in the weight and in its fp32 master, each with its piece of the mask.

        To change them, use `writing`.
        """
        if not shard.size:
            return []
        if shard.bounds:
            # Sharding places a master weight, and during an update the weight too, more finely than the mask.
            tensors = (weight, *self.masters(shard))
            return [
                (flat_view(local(one)), slice_mask(keep, shard.bounds, shard_bounds(one))) for one in tensors
            ]
        views = [flat_view(master, shard.offset, shard.size) for master in self.masters(shard)]
        return [(view, keep) for view in (self.values(weight, shard), *views)]

    @contextmanager
    def writing(
        self, weight: paddle.Tensor, shard: ParamShard, keep: Any
    ) -> Iterator[list[tuple[paddle.Tensor, Any]]]:
        """`copies`, all on the weight's device. A master that is elsewhere goes back there afterwards.

        `offload_optim` keeps masters in pinned memory between steps, where a write through a view is lost.
        """
        masters = [] if shard.bounds else self.masters(shard)
        place = self.values(weight, shard).place if masters else None
        offloaded = [(master, master.place) for master in masters if not master.place._equals(place)]
        for master, _ in offloaded:
            move_in_place(master, place)
        try:
            yield self.copies(weight, shard, keep)
        finally:
            for master, home in offloaded:
                move_in_place(master, home)

    def finish_gathers(self) -> None:
        """Wait until every weight on this rank holds the last update."""

    def broadcast_shards(self, weights: list[paddle.Tensor]) -> None:
        """Send this rank's parts of `weights` to the ranks that hold copies. Every rank must ask."""


EMPTY_SHARD = ParamShard(0, 0, "")
