"""The layouts of Paddle's sharding stages."""

from dataclasses import dataclass

import paddle
from paddle import distributed, nn
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizer,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import (
    GroupShardedOptimizerStage2,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3
from paddle.optimizer import Optimizer

from ..errors import ASPError
from ..patches import sharding
from ..patches.loss_scaling import clear_padding_too
from ..runtime import optimizers
from ..runtime.optimizers import SplitParamOptimizer, WholeWeightOptimizer
from ..runtime.tensors import flat_view, size_of
from . import overlap
from .layout import EMPTY_SHARD, Layout, ParamShard


def layout_of(optimizer: Optimizer | None) -> Layout:
    """Return the layout that the wrappers of `optimizer` give the weights."""
    for link in optimizers.chain(optimizer):
        if isinstance(link, SplitParamOptimizer):
            return SplitParam(optimizer, link)
        if isinstance(link, DygraphShardingOptimizer):
            return Stage1(optimizer, link, link._hcg.get_sharding_parallel_group())
        if isinstance(link, GroupShardedOptimizerStage2):
            return WholeWeights(optimizer, link, link._group)
    wrapper = optimizers.stage3_wrapper(optimizer)
    return Stage3(optimizer, wrapper) if wrapper else Layout(optimizer)


def check_optimizer(optimizer: Optimizer) -> None:
    """Reject the wrappers whose updates the masks cannot reach."""
    for link in optimizers.chain(optimizer):
        if vars(link).get("offload"):
            raise ASPError("Sparse training does not support offload: remove it from --sharding.")
        if vars(link).get("enable_tensor_fusion"):
            raise ASPError("Sparse training does not support the tensor fusion of shard_optimizer.")


def fix_sharded_optimizer(optimizer: Optimizer) -> None:
    """Apply the fixes for stage 3 and for `split_param`. A second call changes nothing."""
    sharding.restore_weight_decay(optimizer)
    for link in optimizers.chain(optimizer):
        if isinstance(link, SplitParamOptimizer):
            clear_padding_too(link)
            overlap.skip_frozen_weights(link)


def layout_in(model: nn.Layer) -> Layout:
    """Return the layout of a model whose optimizer is unknown. Only stage 3 moves the weights themselves."""
    wrapper = sharding.wrapper_around(model)
    return layout_of(wrapper._optim) if wrapper else Layout(None)


def _clipped(weight: paddle.Tensor, begin: int, end: int, holder: str) -> ParamShard:
    """Return a slice of a padded weight, without the padding."""
    size = min(end, size_of(weight)) - begin
    return ParamShard(begin, size, holder) if size > 0 else EMPTY_SHARD


@dataclass
class WholeWeights(Layout):
    """In stages 1 and 2, one rank updates a full weight and broadcasts it."""

    _sharder: WholeWeightOptimizer
    _group: Group

    def shard(self, weight: paddle.Tensor) -> ParamShard:
        owner = self._sharder._param2rank.get(weight.name, self._group.rank)
        if owner != self._group.rank:
            return EMPTY_SHARD
        return super().shard(weight)

    def finish_gathers(self) -> None:
        overlap.finish_broadcasts(self._sharder)

    def broadcast_shards(self, weights: list[paddle.Tensor]) -> None:
        for weight in weights:
            owner = self._sharder._param2rank.get(weight.name)
            if owner is not None:
                distributed.broadcast(flat_view(weight), self._group.ranks[owner], self._group)


class Stage1(WholeWeights):
    """With tensor fusion, the optimizer updates a buffer that holds many weights."""

    def shard(self, weight: paddle.Tensor) -> ParamShard:
        shard = super().shard(weight)
        if shard.size and self._sharder.tensor_fusion and self._sharder.fuse_optimizer:
            for fused in self._sharder._rank2fused[self._group.rank]:
                offset = (weight.data_ptr() - fused.data_ptr()) // fused.element_size()
                if 0 <= offset < size_of(fused):
                    return ParamShard(0, shard.size, fused.name, offset)
        return shard


@dataclass
class SplitParam(Layout):
    """Each rank updates a flat slice of a bucket of weights. A slice may start inside a group."""

    _sharder: SplitParamOptimizer

    def shard(self, weight: paddle.Tensor) -> ParamShard:
        buckets = self._sharder.param2bucket.get(weight.name)
        if not buckets:
            # A pipeline that overlaps its reductions has no buckets before its first step.
            return ParamShard(0, size_of(weight), "")
        view = buckets[0]._sharding_param_grad_view[weight.name]
        return _clipped(weight, view._param_begin - view._index, view._param_end - view._index, weight.name)

    def finish_gathers(self) -> None:
        overlap.finish_all_gathers(self._sharder)

    def broadcast_shards(self, weights: list[paddle.Tensor]) -> None:
        for bucket in self._sharder._comm_buffer_list:
            bucket.sync_params()


@dataclass
class Stage3(Layout):
    """Between uses, a rank holds only its flat slice of a large weight. Small weights stay unsharded."""

    _wrapper: GroupShardedStage3

    def shard(self, weight: paddle.Tensor) -> ParamShard:
        slices = self._wrapper._param2buffer.get(weight.name)
        if not slices:
            return ParamShard(0, size_of(weight), weight.name, repeated=True)
        begin, end = slices[self._wrapper._rank]
        return _clipped(weight, begin, end, sharding.SLICE_PREFIX + weight.name)

    def full(self, weight: paddle.Tensor) -> paddle.Tensor:
        if sharding.is_sliced(weight):
            return sharding.gathered(self._wrapper, weight)
        return weight

    def stored(self, weight: paddle.Tensor) -> tuple[paddle.Tensor, int]:
        if not sharding.is_sliced(weight):
            return super().stored(weight)
        shard = self.shard(weight)
        if not shard.size:
            return paddle.empty([0], weight.dtype), 0
        return self.values(weight, shard), shard.begin

    def values(self, weight: paddle.Tensor, shard: ParamShard) -> paddle.Tensor:
        if sharding.is_sliced(weight):
            return flat_view(weight.fw_storage, 0, shard.size)
        return super().values(weight, shard)
