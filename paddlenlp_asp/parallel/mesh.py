"""Which block of a distributed tensor this rank holds, by its mesh and placements."""

import math

import numpy as np
import paddle
from paddle import distributed
from paddle.distributed.auto_parallel.api import dtensor_from_local, dtensor_to_local

from ..runtime.tensors import over_replicas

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


def own_block(values: paddle.Tensor, like: paddle.Tensor) -> paddle.Tensor:
    """Cut from plain `values` the block that this rank holds of `like`, if that is distributed."""
    if not like.is_dist():
        return values
    return values[tuple(slice(*span) for span in shard_bounds(like))].contiguous()


def as_distributed(block: paddle.Tensor, like: paddle.Tensor) -> paddle.Tensor:
    """Undo `local` for values that are placed as `like` is."""
    if not like.is_dist():
        return block
    return paddle.Tensor(block, dims=like.shape, process_mesh=like.process_mesh, placements=like.placements)


def own_rows(batch: paddle.Tensor | None) -> paddle.Tensor:
    """Return this replica's samples of a distributed batch as a plain tensor, with a way for gradients."""
    if batch is None or not batch.is_dist():
        return batch
    mesh = batch.process_mesh
    placements = over_replicas(mesh, distributed.Shard(0))
    return dtensor_to_local(distributed.reshard(batch, mesh, placements), mesh, placements)


def mean_of_replicas(loss: paddle.Tensor, batch: paddle.Tensor) -> paddle.Tensor:
    """Return the loss of a `batch`, given on each replica that of its `own_rows`."""
    if not batch.is_dist():
        return loss
    mesh = batch.process_mesh
    return dtensor_from_local(loss.reshape([1]), mesh, over_replicas(mesh, distributed.Shard(0))).mean()
