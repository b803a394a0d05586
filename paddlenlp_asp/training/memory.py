"""An estimate of the memory that distillation takes, so that a run knows at its start whether it fits."""

import paddle
from paddle import nn

from ..parallel.mesh import is_on_this_rank
from ..runtime.offload import device_bytes
from ..runtime.ranks import all_gather_objects
from ..runtime.tensors import local, size_of
from .teacher_weights import DEVICE_SHARE

OPTIMIZER_BYTES = 12
"""For each weight: Adam's two moments, and a master copy, which a float32 weight does not need."""


def bytes_for_weights(model: nn.Layer, width: int, for_training: float) -> float:
    """Return the bytes of this rank's student, masks and teacher, and `for_training` more for each weight.

    `width` is the size of one value in the type that the run computes in.
    """
    count = sum(size_of(local(weight)) for weight in model.parameters() if is_on_this_rank(weight))
    teacher: float = width * count
    if paddle.get_device() != "cpu":
        teacher = min(teacher, DEVICE_SHARE * device_bytes())
    return (width + 1 + for_training) * count + teacher


def share_of_memory(needed: float) -> float:
    """Return the largest share of a device that any rank would take. It is collective."""
    if paddle.get_device() == "cpu":
        needed *= paddle.distributed.get_world_size()
    return max(all_gather_objects(needed / device_bytes()))
