"""Weights that pipeline stages share, such as a tied embedding.

Paddle means to count one once in the gradient norm, but looks for it by the wrong name and counts it twice.
"""

from collections.abc import Iterator

import paddle
from paddle import distributed, nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer


def shared_weights(model: nn.Layer) -> Iterator[tuple[paddle.Tensor, list[int]]]:
    """Yield each weight that stages share, with the ranks that hold it."""
    for layer in model.sublayers(include_self=True):
        for sharing in layer.shared_comm.values() if isinstance(layer, PipelineLayer) else ():
            for name in sharing["weight_attr"]:
                yield getattr(sharing["layer"], name), sharing["ranks"]


def count_shared_weights_once(model: nn.Layer) -> None:
    for weight, ranks in shared_weights(model):
        weight.is_firstly_shared = distributed.get_rank() == min(ranks)
