"""A model split by tensor or pipeline parallelism: its full shapes, and what its ranks agree on."""

from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import paddle
from paddle import distributed, nn
from paddle.distributed import fleet
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.distributed.fleet.utils.sequence_parallel_utils import ColumnSequenceParallelLinear

from ..masks import Pattern
from ..patches.sharding import shared_weights
from ..runtime.patching import layers_in
from ..runtime.ranks import all_gather_objects, rank_and_count
from ..runtime.tensors import has_distributed_weights
from .mesh import shard_bounds

Value = TypeVar("Value")


@dataclass(frozen=True)
class ModelSplit:
    """The groups whose ranks hold different shards of one model. A group that splits nothing is None."""

    tensor: Group = None
    pipeline: Group = None
    tied: frozenset[int] = frozenset()
    """The ids of the weights that several stages hold."""
    meshes: bool = False
    """Whether it has distributed tensors."""

    @classmethod
    def of(cls, model: nn.Layer) -> "ModelSplit":
        """Return how `model` is split over the ranks."""
        if has_distributed_weights(model):
            return cls(meshes=True)
        topology = getattr(fleet.fleet, "_hcg", None)
        if topology is None or distributed.get_world_size() == 1:
            return cls()
        is_piped = bool(layers_in(model, PipelineLayer))
        is_split = any(getattr(weight, "is_distributed", False) for weight in model.parameters())
        tensor = topology.get_model_parallel_group()
        pipeline = topology.get_pipe_parallel_group()
        # A pipeline stage may have no split weight, and must join in all the same.
        if tensor.nranks < 2 or not (is_split or is_piped):
            tensor = None
        if pipeline.nranks < 2 or not is_piped:
            pipeline = None
        return cls(tensor, pipeline, frozenset(id(weight) for weight, _ in shared_weights(model)))

    def replica_and_count(self) -> tuple[int, int]:
        """Return which copy of a model without a pipeline this rank belongs to, and the number of copies."""
        rank, count = rank_and_count()
        shards = self.tensor.nranks if self.tensor else 1
        return rank // shards, count // shards

    def full_shape(self, weight: paddle.Tensor) -> tuple[int, ...]:
        """Return the shape that `weight` has on one process."""
        shape = list(weight.shape)
        axis = self.split_axis(weight)
        if axis is not None:
            shape[axis] *= self.tensor.nranks
        return tuple(shape)

    def split_axis(self, weight: paddle.Tensor) -> int | None:
        """Return the axis along which tensor parallel cuts `weight`, or None if it does not."""
        if self.tensor and getattr(weight, "is_distributed", False):
            return getattr(weight, "split_axis", None)
        return None

    def conflict(self, name: str, weight: paddle.Tensor, axis: int, pattern: Pattern) -> str | None:
        """Return why the ranks could not give this weight the mask that one process would, or None."""
        if id(weight) in self.tied:
            return f"{name} is tied across pipeline stages, and cannot be pruned: do not include it."
        if weight.is_dist():
            return _cut_by_placements(name, weight, axis, pattern)
        cut = self.split_axis(weight)
        if cut is None or (cut != axis and not pattern.transposable):
            return None
        size = weight.shape[cut]
        if cut != axis and "gate_up_fused_proj" in name:
            # It holds this rank's shards of the gate and of the up projection side by side.
            size //= 2
        if not size % pattern.m:
            return None
        degree = self.tensor.nranks
        side = "inputs" if cut == axis else "outputs"
        return (
            f"Tensor parallel degree {degree} would cut a {pattern} group of {name}: its {size * degree} "
            f"{side} make {size} a rank, which is not a multiple of {pattern.m}. Use another degree, or "
            "exclude the weight."
        )

    def gathered(self, shard: paddle.Tensor, axis: int | None) -> paddle.Tensor:
        """Join the tensor-parallel ranks' shards along `axis`. None says that the tensor is unsharded."""
        if axis is None or self.tensor is None:
            return shard
        shards: list[paddle.Tensor] = []
        distributed.all_gather(shards, shard.detach().contiguous(), self.tensor)
        return paddle.concat(shards, axis)

    def local_shard(self, full: paddle.Tensor, axis: int | None) -> paddle.Tensor:
        """Return this rank's shard of `full`. It undoes `gathered`."""
        if axis is None or self.tensor is None:
            return full
        return paddle.split(full, self.tensor.nranks, axis)[self.tensor.rank]

    def full_input(self, linear: nn.Layer, values: paddle.Tensor) -> paddle.Tensor:
        """Return the input that `linear` would read on one process."""
        if isinstance(linear, ColumnSequenceParallelLinear):
            return self.gathered(values, 0)
        weight = next(param for param in linear.parameters(include_sublayers=False) if param.ndim == 2)
        if self.split_axis(weight) == 0 and values.shape[-1] == weight.shape[0]:
            return self.gathered(values, -1)
        return values

    def of_logits(self, model: nn.Layer, logits: paddle.Tensor) -> "ModelSplit":
        """Return how the last axis of `logits` is split: like the model, or not at all."""
        vocabulary = getattr(getattr(model, "config", None), "vocab_size", None)
        if self.tensor and logits.ndim > 1 and logits.shape[-1] * self.tensor.nranks == vocabulary:
            return self
        return ModelSplit()

    def gather_from_stages(self, values: list[Value]) -> list[Value]:
        """Join the lists of all pipeline stages. It is collective."""
        return _gather_lists(values, self.pipeline)

    def gather_from_all(self, values: list[Value]) -> list[Value]:
        """Join the lists of all ranks that hold a shard of the model. It is collective."""
        if self.meshes:
            return list(chain(*all_gather_objects(values)))
        return self.gather_from_stages(_gather_lists(values, self.tensor))


def mode_without_blocks(model: nn.Layer) -> str | None:
    """Return the parallel mode, if any, in which a rank cannot run the blocks on samples of its choice."""
    config = getattr(model, "config", None)
    split = ModelSplit.of(model)
    if split.pipeline:
        return "pipeline"
    if split.meshes:
        return "semi-auto"
    if getattr(config, "context_parallel_degree", 1) > 1 or getattr(config, "sep_parallel_degree", 1) > 1:
        return "context or sep"
    return "sequence" if getattr(config, "sequence_parallel", False) else None


def _cut_by_placements(name: str, weight: paddle.Tensor, axis: int, pattern: Pattern) -> str | None:
    """Return why the placements of a distributed weight would cut a group, or None."""
    grouped_axes = (0, 1) if pattern.transposable else (axis,)
    for rank in weight.process_mesh.process_ids:
        for at in grouped_axes:
            start, stop = shard_bounds(weight, rank)[at]
            if (stop - start) % pattern.m:
                return (
                    f"Its placements would cut a {pattern} group of {name}: axis {at} of "
                    f"{list(weight.shape)} makes {stop - start} a rank, not a multiple of {pattern.m}."
                )
    return None


def _gather_lists(values: list[Value], group: Group | None) -> list[Value]:
    if group is None:
        return values
    return list(chain(*all_gather_objects(values, group)))
