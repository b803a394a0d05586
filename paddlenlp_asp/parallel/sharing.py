"""How all ranks share the work of one calibration. In a single process, nothing here changes anything.

Each replica of the model runs a share of the batches, and the ranks add up their Hessians and gradients.
A layer's outputs do not depend on each other, so each rank then solves a share of the columns of every
weight. That is even, however the layers differ in size. All ranks join the same columns, and so end alike.
"""

import math

import paddle
from paddle import Tensor, distributed

from ..runtime.ranks import rank_and_count


def summed(values: Tensor) -> Tensor:
    """Overwrite `values` with their sum over all ranks, and return them.

    The tensor-parallel ranks of a replica each add the same. No method minds that factor.
    """
    if rank_and_count()[1] > 1:
        distributed.all_reduce(values)
    return values


def own_share(values: Tensor, axis: int, multiple: int = 1) -> Tensor:
    """Return this rank's part along `axis`, in a `multiple` of that size. Zeros fill the last parts."""
    rank, count = rank_and_count()
    if count == 1:
        return values
    shape = values.shape
    size = math.ceil(shape[axis] / count / multiple) * multiple
    shape[axis] = size * count - shape[axis]
    if shape[axis]:
        values = paddle.concat([values, paddle.zeros(shape, values.dtype)], axis)
    return values.split(count, axis)[rank].contiguous()


def joined(share: Tensor, axis: int, size: int) -> Tensor:
    """Undo `own_share` of a tensor that had this `size` along `axis`."""
    _, count = rank_and_count()
    if count == 1:
        return share
    rows = len(share)
    whole = paddle.empty([count * rows, *share.shape[1:]], share.dtype)
    distributed.stream.all_gather(whole, share.contiguous())
    if axis:
        # Unlike an ordinary slice, this one never copies.
        whole = paddle.concat([whole._slice(at, at + rows) for at in range(0, len(whole), rows)], axis)
    if whole.shape[axis] == size:
        return whole
    return whole.split([size, -1], axis)[0].contiguous()
