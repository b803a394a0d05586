"""Keeping the pattern: the mask goes on where the optimizer updates its own shard of a weight."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import paddle
from paddlenlp.utils.log import logger

from ..errors import ASPError
from ..masks.weights import check_sparsity, count_nonzero
from ..parallel.layout import ParamShard
from ..parallel.mesh import is_on_this_rank
from ..parallel.sharded import check_optimizer, fix_sharded_optimizer, layout_of
from ..patches.loss_scaling import fix_user_scalers
from ..pruning import mask_state
from ..pruning.static_graph import decorate_static
from ..runtime import optimizers
from ..runtime.optimizers import on_distributed_load
from ..runtime.patching import replaced
from ..runtime.tensors import local
from .recipes.base import Recipe

Optimizer = TypeVar("Optimizer")


def decorate(optimizer: Optimizer) -> Optimizer:
    """Make `optimizer` keep the pattern of whatever `prune_model` prunes, before or after this call.

    Returns the same object, so its type, state and checkpoints are unchanged.
    """
    if paddle.in_dynamic_mode():
        mask_hook_of(optimizer)
    else:
        decorate_static(_innermost(optimizer))
    return optimizer


def _innermost(optimizer: Any) -> Any:
    if not (updaters := optimizers.updaters(optimizer)):
        raise ASPError(f"decorate takes a Paddle optimizer, not {type(optimizer).__name__}.")
    return updaters[-1]


def mask_hook_of(optimizer: Any) -> "OptimizerMaskHook":
    state = vars(_innermost(optimizer))
    if "asp_mask_hook" not in state:
        state["asp_mask_hook"] = OptimizerMaskHook()
    state["asp_mask_hook"].follow(optimizer)
    return state["asp_mask_hook"]


class OptimizerMaskHook:
    """Applies the masks of one optimizer's weights after each update."""

    def __init__(self) -> None:
        self.expects_masks = True
        self._optimizer: Any = None
        self._hooked: list[Any] = []
        self._weights: dict[int, paddle.Tensor] = {}
        self._by_holder: dict[str, list[paddle.Tensor]] = {}
        self._outdated = True
        self._updated = False
        self._checked = False
        """Whether the running step has looked at every mask already."""
        self._recipe: Recipe | None = None
        self._latent_shards: dict[int, ParamShard] = {}

    def follow(self, optimizer: Any) -> None:
        """Learn of `optimizer`: the decorated one, or one that has since been wrapped around it."""
        if self._optimizer is None or any(link is self._optimizer for link in optimizers.chain(optimizer)):
            self._optimizer = optimizer
        check_optimizer(self._optimizer)
        fix_sharded_optimizer(self._optimizer)
        self.layout = layout_of(self._optimizer)
        self._weights.update((id(weight), weight) for weight in optimizers.parameters(optimizer))
        for weight in self._weights.values():
            mask_state.attach_layout(weight, self.layout)
        if paddle.distributed.get_world_size() > 1:
            fix_user_scalers()
            on_distributed_load(mask_state.invalidate_mask)
        for updater in optimizers.updaters(optimizer):
            if updater not in self._hooked:
                self._hooked.append(updater)
                optimizers.around_update(updater, self._refresh_masks, self._mask)
                optimizers.around_step(updater, self._step, self._invalidate_masks)
        self._outdated = True

    def follow_recipe(self, recipe: Recipe | None) -> None:
        """Call `recipe`, which has just started, around each update. Its masks need not be read again."""
        self._recipe, self._outdated = recipe, True
        if recipe and not recipe.latent:
            for _, mask in self._masked():
                mask.in_use = True

    def _invalidate_masks(self) -> None:
        for weight in self._weights.values():
            mask_state.invalidate_mask(weight)

    def _masked(self) -> list[tuple[paddle.Tensor, mask_state.MaskState]]:
        return [(weight, mask) for weight in self._weights.values() if (mask := mask_state.mask_of(weight))]

    def _refresh_masks(self) -> None:
        """Before their first update, read the masks from the weights again.

        Since `prune_model`, the weights may have been loaded from a checkpoint, broadcast from another
        rank, moved to another device or sharded.
        """
        if not paddle.in_dynamic_mode():
            raise ASPError("An optimizer decorated in dynamic mode cannot go into dist.to_static's graph.")
        if self._recipe and not self._checked:
            self._recipe.before_update()
        if not self._outdated and (self._checked or all(mask.in_use for _, mask in self._masked())):
            return
        self.follow(optimizers.outermost(self._optimizer))
        self._by_holder = defaultdict(list)
        if unread := [weight for weight, mask in self._masked() if not mask.in_use]:
            self.layout.finish_gathers()
            mask_state.restore_kept_zeros(unread, self.layout)
        for weight, mask in self._masked():
            if not mask.in_use or mask.shard != self.layout.shard(weight):
                self.layout.finish_gathers()
                mask = mask_state.prune_weight(weight, mask.pattern, mask.axis, self.layout)
                mask.in_use = True
            self._by_holder[mask.shard.holder].append(weight)
        for latent in self._recipe.sparse.chosen if self._recipe and self._recipe.latent else ():
            # Look it up now, because during an update sharding gives a distributed weight other placements.
            self._latent_shards[id(latent.weight)] = shard = self.layout.shard(latent.weight)
            self._by_holder[shard.holder].append(latent.weight)
        if self.expects_masks:
            self._check_for_lost_masks()
        if self.expects_masks and not self._by_holder:
            self.expects_masks = False
            logger.warning("The decorated optimizer has no pruned weight: it trains dense until prune_model.")
        self._outdated = False

    def _check_for_lost_masks(self) -> None:
        """Raise if a weight is sparse and has no mask, as the new weights that `shard_tensor` makes are."""
        for weight in self._weights.values():
            unmasked = weight.ndim == 2 and not weight.stop_gradient and not mask_state.mask_of(weight)
            if not (unmasked and weight.is_dist() and is_on_this_rank(weight)):
                continue
            if count_nonzero(local(weight)) and check_sparsity(weight):
                raise ASPError(f"{weight.name} has lost its mask: call prune_model after shard_tensor.")

    def _mask(self, holders: Iterable[str]) -> None:
        self._updated = True
        for holder in holders:
            for weight in self._by_holder.get(holder, ()):
                if mask := mask_state.mask_of(weight):
                    self.layout.update(weight, mask.shard, mask.keep, mask_state.zero_pruned)
                elif self._recipe:
                    rate = _innermost(self._optimizer).get_lr()
                    self._recipe.after_update(weight, self.layout, self._latent_shards[id(weight)], rate)

    def _step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Mask around `step` too, for optimizers that write to weights in their own way, as L-BFGS does."""
        self._refresh_masks()
        self._updated = False
        if closure := kwargs.pop("closure", args[0] if args and callable(args[0]) else None):
            args = (lambda: self._evaluate_masked(closure), *args[1:])
        with replaced(self, "_checked", True):
            result = step(*args, **kwargs)
        if closure or not self._updated:
            self._mask(self._by_holder)
        return result

    def _evaluate_masked(self, closure: Callable[[], Any]) -> Any:
        """Run a line search's closure on the sparse model, and zero the gradients of the pruned weights."""
        self._mask(self._by_holder)
        loss = closure()
        for weight, mask in self._masked():
            if weight.grad is not None:
                mask_state.zero_pruned(weight.grad, mask.keep)
        return loss
