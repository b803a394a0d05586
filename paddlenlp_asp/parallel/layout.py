"""Which part of a weight this rank updates, and where that part and its master copy live."""

from dataclasses import dataclass
from typing import Any

import paddle

from ..upstream import optimizers
from ..upstream.tensors import flat_view, size_of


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


class Layout:
    """Every weight is whole on this rank, and this rank updates all of it."""

    def __init__(self, optimizer: Any = None) -> None:
        self._updaters = optimizers.updaters(optimizer)

    def part(self, weight: paddle.Tensor) -> Part:
        return Part(0, size_of(weight), weight.name)

    def whole(self, weight: paddle.Tensor) -> paddle.Tensor:
        """The weight as its layer sees it. Every rank must ask, and must not keep it."""
        return weight

    def values(self, weight: paddle.Tensor, part: Part) -> paddle.Tensor:
        """A writable flat view of `part`."""
        return flat_view(weight, part.begin, part.size)

    def copies(self, weight: paddle.Tensor, part: Part) -> list[paddle.Tensor]:
        """`values`, and the same elements of the fp32 master weight where there is one."""
        if not part.size:
            return []
        masters = (optimizers.master_weight(updater, part.holder) for updater in self._updaters)
        views = [flat_view(master, part.offset, part.size) for master in masters if master is not None]
        return [self.values(weight, part), *views]

    def finish_gathers(self) -> None:
        """Wait until every weight on this rank holds the last update."""

    def share_parts(self, weights: list[paddle.Tensor]) -> None:
        """Send this rank's parts of `weights` to the ranks that hold copies. Every rank must ask."""


NOTHING = Part(0, 0, "")
