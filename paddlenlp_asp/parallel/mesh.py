"""Which block of a distributed tensor this rank holds, by its mesh and placements."""

import math

import numpy as np
import paddle
from paddle import distributed

Bounds = tuple[tuple[int, int], ...]
"""A start and a stop for each axis."""


def is_on_this_rank(tensor: paddle.Tensor) -> bool:
    """Return False for a distributed tensor whose mesh leaves this rank out."""
    return not tensor.is_dist() or distributed.get_rank() in tensor.process_mesh.process_ids


def shard_bounds(tensor: paddle.Tensor, rank: int | None = None) -> Bounds:
    """Return the bounds of a rank's shard of a distributed tensor. An ordinary tensor has none."""
    if not tensor.is_dist():
        return ()
    if rank is None:
        rank = distributed.get_rank()
    mesh = tensor.process_mesh
    bounds = [(0, size) for size in tensor.shape]
    places = np.unravel_index(mesh.process_ids.index(rank), mesh.shape)
    for placement, place, count in zip(tensor.placements, places, mesh.shape, strict=True):
        if placement.is_shard():
            start, stop = bounds[placement.get_dim()]
            size = math.ceil((stop - start) / count)
            first = min(start + int(place) * size, stop)
            bounds[placement.get_dim()] = first, min(first + size, stop)
    return tuple(bounds)


def slice_mask(keep: paddle.Tensor, bounds: Bounds, inner: Bounds) -> paddle.Tensor:
    """Cut the flat mask of `inner` out of the flat mask of the larger `bounds`."""
    if inner == bounds:
        return keep
    spans = [slice(start - base, stop - base) for (start, stop), (base, _) in zip(inner, bounds, strict=True)]
    block = keep.reshape([stop - start for start, stop in bounds])
    return block[tuple(spans)].contiguous().reshape([-1])
