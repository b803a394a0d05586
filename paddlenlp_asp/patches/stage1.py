"""Fixes sharding stage 1 when it fuses weights into buffers, for tensor fusion or to overlap reductions.

- With `enable_stage1_overlap` alone it updates weight by weight but decays only buffers, so nothing decays.
- With `enable_stage1_tensor_fusion` its optimizer state belongs to the buffers, which no checkpoint can load.
"""

from typing import Any

from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizer,
)

from . import optimizers
from .patching import patch


def update_weight_by_weight(optimizer: Any) -> None:
    """Update each weight by itself, while communication stays fused. Call it before the first step."""
    for link in optimizers.chain(optimizer):
        if isinstance(link, DygraphShardingOptimizer) and (link.tensor_fusion or link.comm_overlap):
            patch(link, "fuse_optimizer", False)
            if link.origin_decay_param_fun is not None:
                link._set_inner_opt_attr("_apply_decay_param_fun", link.origin_decay_param_fun)
