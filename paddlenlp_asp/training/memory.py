"""An estimate of the memory that distillation takes, so that a run knows at its start whether it fits."""

import paddle
from paddle import nn

from ..runtime.offload import device_bytes
from ..runtime.ranks import all_gather_objects
from ..runtime.tensors import local, size_of
from .teacher_weights import is_large, weights_of


def bytes_for_weights(model: nn.Layer, width: int, gradient: int, shards: int) -> float:
    """Return what this rank needs for the student, its teacher, the masks and the optimizer.

    Args:
        model: The student.
        width: The bytes of a value, in the type that the run computes in.
        gradient: The bytes of a weight's gradient, or 0 if the weights are frozen.
        shards: The number of ranks over which the optimizer and the masks are split.
    """
    count = sum(size_of(local(weight)) for weight in weights_of(model).values())
    teacher: float = width * count
    if is_large(teacher):
        teacher /= paddle.distributed.get_world_size()
    if is_large(teacher):
        teacher = 0
    # Adam has two moments, and for a half-precision weight a master copy. A mask takes a byte.
    state = 9 if width == 4 else 13
    return (width + (gradient + state / shards if gradient else 1)) * count + teacher


def share_of_memory(needed: float) -> float:
    """Return the largest share of a device that any rank would take. It is collective."""
    if paddle.get_device() == "cpu":
        needed *= paddle.distributed.get_world_size()
    return max(all_gather_objects(needed / device_bytes()))
