"""Which part of a weight this rank updates, and where that part and its master copy live."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import paddle

from ..upstream import optimizers
from ..upstream.tensors import flat_view, local, move_in_place, size_of
from .mesh import Box, box_of, cut_to, is_here


@dataclass(frozen=True)
class Part:
    """`size` elements of a flattened weight from `begin`.

    The optimizer knows them as the elements from `offset` of the tensor named `holder`. `repeated` says
    that every rank of a sharding group updates them.
    """

    begin: int
    size: int
    holder: str
    offset: int = 0
    repeated: bool = False
    box: Box = ()
    """Of a distributed tensor, the block that stands for the weight."""


class Layout:
    """This rank updates all that it holds of every weight."""

    def __init__(self, optimizer: Any = None) -> None:
        self._updaters = optimizers.updaters(optimizer)

    def part(self, weight: paddle.Tensor) -> Part:
        return (
            Part(0, size_of(local(weight)), weight.name, box=box_of(weight)) if is_here(weight) else NOTHING
        )

    def whole(self, weight: paddle.Tensor) -> paddle.Tensor:
        """The weight as its layer sees it on this rank. Every rank must ask, and must not keep it."""
        return local(weight)

    def stored(self, weight: paddle.Tensor) -> tuple[paddle.Tensor, int]:
        """A writable flat view of all that this rank keeps of the weight, and its start in `whole`."""
        return flat_view(local(weight)), 0

    def values(self, weight: paddle.Tensor, part: Part) -> paddle.Tensor:
        """A writable flat view of `part`."""
        return flat_view(local(weight), part.begin, part.size)

    def masters(self, part: Part) -> list[paddle.Tensor]:
        found = (optimizers.master_weight(updater, part.holder) for updater in self._updaters)
        return [master for master in found if master is not None and part.size]

    def copies(self, weight: paddle.Tensor, part: Part, keep: Any) -> list[tuple[paddle.Tensor, Any]]:
        """Flat views of `part` in the weight and in its fp32 master, each with its piece of the mask.

        To change them, use `writing`.
        """
        if not part.size:
            return []
        if part.box:
            # Sharding places a master weight, and during an update the weight too, more finely than the mask.
            tensors = (weight, *self.masters(part))
            return [(flat_view(local(one)), cut_to(keep, part.box, box_of(one))) for one in tensors]
        views = [flat_view(master, part.offset, part.size) for master in self.masters(part)]
        return [(view, keep) for view in (self.values(weight, part), *views)]

    @contextmanager
    def writing(
        self, weight: paddle.Tensor, part: Part, keep: Any
    ) -> Iterator[list[tuple[paddle.Tensor, Any]]]:
        """`copies`, all on the weight's device. A master that is elsewhere goes back there afterwards.

        `offload_optim` keeps masters in pinned memory between steps, where a write through a view is lost.
        """
        masters = [] if part.box else self.masters(part)
        place = self.values(weight, part).place if masters else None
        offloaded = [(master, master.place) for master in masters if not master.place._equals(place)]
        for master, _ in offloaded:
            move_in_place(master, place)
        try:
            yield self.copies(weight, part, keep)
        finally:
            for master, home in offloaded:
                move_in_place(master, home)

    def finish_gathers(self) -> None:
        """Wait until every weight on this rank holds the last update."""

    def share_parts(self, weights: list[paddle.Tensor]) -> None:
        """Send this rank's parts of `weights` to the ranks that hold copies. Every rank must ask."""


NOTHING = Part(0, 0, "")
