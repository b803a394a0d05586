"""The optimizer hook, which keeps pruned weights at zero while they train.

A sparse step has three parts, as in NVIDIA's ASP: mask the gradient, step, mask the weight.

1. Mask the gradient (`_masked_closure`). Only a line search, such as L-BFGS, needs this. It chooses its
   direction and its step by the gradients. Other optimizers get the gradients as they are, because part 3
   undoes whatever they do to a pruned value.
2. Step. This is the optimizer's own update, unchanged.
3. Mask the weight (`_mask_weights`), and its float32 master copy.

Part 3 happens where the optimizer updates its own shard of a weight, before that shard is sent to other
ranks. So this one hook serves every parallel mode, and no rank ever computes with an unmasked weight.

Each weight carries its mask (`pruning/mask_state.py`). Before a step, `_before_update` checks that those
masks still fit the weights. Under a latent recipe a weight has no mask, and part 3 calls the recipe instead.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import paddle
from paddle.optimizer import Optimizer
from paddlenlp.utils.log import logger

from ..errors import ASPError
from ..masks.weights import check_sparsity, count_nonzero
from ..parallel.layout import ParamShard
from ..parallel.mesh import is_on_this_rank
from ..parallel.sharded import check_optimizer, fix_sharded_optimizer, layout_of
from ..patches.loss_scaling import fix_user_scalers
from ..pruning.mask_state import (
    MaskState,
    attach_layout,
    invalidate_mask,
    mask_of,
    prune_weight,
    restore_kept_zeros,
    zero_pruned,
)
from ..pruning.static_graph import decorate_static
from ..runtime import optimizers
from ..runtime.optimizers import on_distributed_load
from ..runtime.patching import replaced, run_before, wrap
from ..runtime.tensors import local
from .recipes.base import Recipe

AnyOptimizer = TypeVar("AnyOptimizer")


def decorate(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Make `optimizer` keep the pattern of whatever `prune_model` prunes, before or after this call.

    Args:
        optimizer: A Paddle optimizer, or Fleet's wrapper of one. It is changed in place.

    Returns:
        The same object, so its type, its state and its checkpoints are unchanged.
    """
    if paddle.in_dynamic_mode():
        mask_hook_of(optimizer)
    else:
        decorate_static(_innermost(optimizer))
    return optimizer


def mask_hook_of(optimizer: Optimizer) -> OptimizerMaskHook:
    """Return the hook of `optimizer`, and install one if it has none."""
    hook = vars(_innermost(optimizer)).setdefault("asp_mask_hook", OptimizerMaskHook(optimizer))
    hook.follow(optimizer)
    return hook


def _innermost(optimizer: Optimizer) -> Optimizer:
    updaters = optimizers.updaters(optimizer)
    if not updaters:
        raise ASPError(f"decorate takes a Paddle optimizer, not {type(optimizer).__name__}.")
    return updaters[-1]


class OptimizerMaskHook:
    """Applies the masks of one optimizer's weights after each update."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.expects_masks = True
        """Whether a weight without a mask may be the user's mistake. A Trainer's dense phase has no masks."""
        self._optimizer = optimizer
        """The outermost wrapper that is known."""
        self._hooked: list[Optimizer] = []
        self._weights: dict[paddle.Tensor, None] = {}
        """An ordered set, so that all ranks go through the weights alike."""
        self._by_holder: dict[str, dict[paddle.Tensor, ParamShard]] = {}
        """The shards to mask, by the name of the tensor that the optimizer updates: often a fused buffer."""
        self._recipe: Recipe | None = None
        self._is_outdated = True
        """Whether `_by_holder` must be built again."""
        self._in_step = False
        """Whether `_step` is running, which has made the checks already."""
        self._has_masked = False

    def follow(self, optimizer: Optimizer) -> None:
        """Hook into `optimizer`: the decorated one, or one that has since been wrapped around it."""
        if any(link is self._optimizer for link in optimizers.chain(optimizer)):
            self._optimizer = optimizer
        check_optimizer(self._optimizer)
        fix_sharded_optimizer(self._optimizer)
        self.layout = layout_of(self._optimizer)
        self._weights |= dict.fromkeys(optimizers.parameters(optimizer))
        for weight in self._weights:
            attach_layout(weight, self.layout)
        if paddle.distributed.get_world_size() > 1:
            fix_user_scalers()
            on_distributed_load(invalidate_mask)
        for updater in optimizers.updaters(optimizer):
            if updater not in self._hooked:
                self._hooked.append(updater)
                optimizers.around_update(updater, self._before_update, self._mask_weights)
                wrap(updater, "step", self._step)
                run_before(updater, "set_state_dict", self._invalidate_masks)
        self._is_outdated = True

    def follow_recipe(self, recipe: Recipe | None) -> None:
        """Call `recipe`, which has just started, around each update. Its masks need not be read again."""
        self._recipe = recipe
        self._is_outdated = True
        if recipe and not recipe.latent:
            for _, mask in self._masks():
                mask.in_use = True

    # A step.

    def _step(self, step: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Wrap the optimizer's `step`, for those that write to weights in their own way, as L-BFGS does."""
        self._before_update()
        self._has_masked = False
        closure: Any = kwargs.pop("closure", None)
        if args and callable(args[0]):
            closure = args[0]
        if closure:
            args = (partial(self._masked_closure, closure), *args[1:])
        with replaced(self, "_in_step", True):
            result = step(*args, **kwargs)
        if closure or not self._has_masked:
            self._mask_weights(self._by_holder)
        return result

    def _masked_closure(self, closure: Callable[[], paddle.Tensor]) -> paddle.Tensor:
        """Run a line search's closure on the sparse model, and zero the gradients of the pruned values."""
        self._mask_weights(self._by_holder)
        loss = closure()
        for weight, mask in self._masks():
            if weight.grad is not None:
                zero_pruned(weight.grad, mask.keep)
        return loss

    def _mask_weights(self, holders: Iterable[str]) -> None:
        """Zero the pruned values in this rank's shards, inside the tensors that have just been updated."""
        self._has_masked = True
        for holder in holders:
            for weight, shard in self._by_holder.get(holder, {}).items():
                mask = mask_of(weight)
                if mask:
                    self.layout.update(weight, mask.shard, mask.keep, zero_pruned)
                elif self._recipe:
                    rate = _innermost(self._optimizer).get_lr()
                    self._recipe.after_update(weight, self.layout, shard, rate)

    # Keeping the masks up to date.

    def _before_update(self) -> None:
        if not paddle.in_dynamic_mode():
            raise ASPError("An optimizer decorated in dynamic mode cannot go into dist.to_static's graph.")
        if not self._in_step:
            if self._recipe:
                self._recipe.before_update()
            if not all(mask.in_use for _, mask in self._masks()):
                self._is_outdated = True
        if self._is_outdated:
            self._read_masks()

    def _read_masks(self) -> None:
        """Read the masks from the weights again, and find the shards that this rank updates.

        Since `prune_model`, the weights may have been loaded from a checkpoint, broadcast from another
        rank, moved to another device or sharded.
        """
        self.follow(optimizers.outermost(self._optimizer))
        layout = self.layout
        unread = [weight for weight, mask in self._masks() if not mask.in_use]
        if unread:
            layout.finish_gathers()
            restore_kept_zeros(unread, layout)

        self._by_holder = defaultdict(dict)
        for weight, mask in self._masks():
            if not mask.in_use or mask.shard != layout.shard(weight):
                layout.finish_gathers()
                mask = prune_weight(weight, mask.pattern, mask.axis, layout)
                mask.in_use = True
            self._by_holder[mask.shard.holder][weight] = mask.shard
        if self._recipe and self._recipe.latent:
            for chosen in self._recipe.sparse.chosen:
                # Look it up now: during an update, sharding gives a distributed weight other placements.
                shard = layout.shard(chosen.weight)
                self._by_holder[shard.holder][chosen.weight] = shard

        if self.expects_masks:
            self._check_for_missing_masks()
        self._is_outdated = False

    def _check_for_missing_masks(self) -> None:
        """Raise if a weight has lost its mask, as the copies that `shard_tensor` makes have. Warn of none."""
        for weight in self._weights:
            unmasked = weight.ndim == 2 and not weight.stop_gradient and not mask_of(weight)
            if not (unmasked and weight.is_dist() and is_on_this_rank(weight)):
                continue
            if count_nonzero(local(weight)) and check_sparsity(weight):
                raise ASPError(f"{weight.name} has lost its mask: call prune_model after shard_tensor.")
        if not self._by_holder:
            self.expects_masks = False
            logger.warning("The decorated optimizer has no pruned weight: it trains dense until prune_model.")

    def _invalidate_masks(self, *_: object, **__: object) -> None:
        for weight in self._weights:
            invalidate_mask(weight)

    def _masks(self) -> list[tuple[paddle.Tensor, MaskState]]:
        """Return each weight that has a mask, with that mask."""
        return [(weight, mask) for weight in self._weights if (mask := mask_of(weight))]
