"""Keeping the pattern: the mask goes on where the optimizer updates its own part of a weight."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import paddle
from paddlenlp.utils.log import logger

from ..errors import ASPError
from ..masks.weights import check_sparsity, count_nonzero
from ..parallel.layout import Part
from ..parallel.sharded import layout_of, mend_sharded, refuse_unsupported
from ..pruning import held
from ..pruning.program import append_masking, watch_programs
from ..pruning.prune import prune_weight, recall_kept_zeros
from ..upstream import optimizers, programs
from ..upstream.distributed_load import on_distributed_load
from ..upstream.loss_scaling import mend_own_scalers
from ..upstream.patching import replaced, run_before, wrap
from ..upstream.tensors import local
from .sr_ste import LearnedMasks

Optimizer = TypeVar("Optimizer")


def decorate(optimizer: Optimizer) -> Optimizer:
    """Make `optimizer` keep the pattern of whatever `prune_model` prunes, before or after this call.

    Returns the same object, so its type, state and checkpoints are unchanged.
    """
    if paddle.in_dynamic_mode():
        keeper_of(optimizer)
    else:
        _decorate_static(_innermost(optimizer))
    return optimizer


def _innermost(optimizer: Any) -> Any:
    if not (updaters := optimizers.updaters(optimizer)):
        raise ASPError(f"decorate takes a Paddle optimizer, not {type(optimizer).__name__}.")
    return updaters[-1]


def _decorate_static(updater: Any) -> None:
    programs.require_default_ir()
    if paddle.distributed.get_world_size() > 1:
        raise ASPError(
            "Sparse training of a static graph on several ranks is not supported: use dynamic mode."
        )
    if "asp_static" not in vars(updater):
        updater.asp_static = True
        programs.after_each_update(updater, append_masking)
        watch_programs()


def keeper_of(optimizer: Any) -> "PatternKeeper":
    state = vars(_innermost(optimizer))
    if "asp_keeper" not in state:
        state["asp_keeper"] = PatternKeeper()
    state["asp_keeper"].follow(optimizer)
    return state["asp_keeper"]


class PatternKeeper:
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
        self._learned: LearnedMasks | None = None
        self._learned_parts: dict[int, Part] = {}
        self._decay = 0.0

    def follow(self, optimizer: Any) -> None:
        """Learn of `optimizer`: the decorated one, or one that has since been wrapped around it."""
        if self._optimizer is None or any(link is self._optimizer for link in optimizers.chain(optimizer)):
            self._optimizer = optimizer
        refuse_unsupported(self._optimizer)
        mend_sharded(self._optimizer)
        self.layout = layout_of(self._optimizer)
        self._weights.update((id(weight), weight) for weight in optimizers.parameters(optimizer))
        for weight in self._weights.values():
            held.attach_layout(weight, self.layout)
        if paddle.distributed.get_world_size() > 1:
            mend_own_scalers()
            on_distributed_load(held.distrust_mask)
        for updater in optimizers.updaters(optimizer):
            if updater not in self._hooked:
                self._hooked.append(updater)
                optimizers.around_update(updater, self._take_over_masks, self._mask)
                wrap(updater, "step", self._step)
                run_before(updater, "set_state_dict", self._distrust_masks)
        self._outdated = True

    def decay_pruned(self, learned: LearnedMasks | None, decay: float = 0.0) -> None:
        """Shrink the weights that `learned` prunes, where a fixed mask would zero them."""
        self._learned, self._decay = learned, decay
        self._outdated = True

    def trust_masks(self) -> None:
        """For a caller who knows that nothing will touch the weights between pruning and the next update."""
        for _, mask in self._masked():
            mask.in_use = True
        self._outdated = True

    def _distrust_masks(self) -> None:
        for weight in self._weights.values():
            held.distrust_mask(weight)

    def _masked(self) -> list[tuple[paddle.Tensor, held.HeldMask]]:
        return [(weight, mask) for weight in self._weights.values() if (mask := held.mask_of(weight))]

    def _take_over_masks(self) -> None:
        """Before their first update, read the masks from the weights again.

        Since `prune_model`, the weights may have been loaded from a checkpoint, broadcast from another
        rank, moved to another device or sharded.
        """
        if not paddle.in_dynamic_mode():
            raise ASPError(
                "An optimizer decorated in dynamic mode cannot go into a graph, as by dist.to_static."
            )
        if self._learned:
            self._learned.check_used()
        if not self._outdated and (self._checked or all(mask.in_use for _, mask in self._masked())):
            return
        self.follow(optimizers.outermost(self._optimizer))
        self._by_holder = defaultdict(list)
        if unread := [weight for weight, mask in self._masked() if not mask.in_use]:
            self.layout.finish_gathers()
            recall_kept_zeros(unread, self.layout)
        for weight, mask in self._masked():
            if not mask.in_use or mask.part != self.layout.part(weight):
                self.layout.finish_gathers()
                mask = prune_weight(weight, mask.pattern, mask.axis, self.layout)
                mask.in_use = True
            self._by_holder[mask.part.holder].append(weight)
        for weight in self._learned.weights if self._learned else ():
            # Asked now, because during an update sharding places a distributed weight otherwise.
            self._learned_parts[id(weight)] = part = self.layout.part(weight)
            self._by_holder[part.holder].append(weight)
        if self.expects_masks:
            self._refuse_lost_masks()
        if self.expects_masks and not self._by_holder:
            self.expects_masks = False
            logger.warning("The decorated optimizer has no pruned weight: it trains dense until prune_model.")
        self._outdated = False

    def _refuse_lost_masks(self) -> None:
        """`shard_tensor` makes a new weight, which has the zeros but not the mask."""
        for weight in self._weights.values():
            bare = (
                weight.is_dist()
                and weight.ndim == 2
                and not weight.stop_gradient
                and not held.mask_of(weight)
            )
            if bare and weight._is_initialized() and count_nonzero(local(weight)) and check_sparsity(weight):
                raise ASPError(
                    f"{weight.name} is sparse but has no mask: call prune_model after shard_tensor."
                )

    def _mask(self, holders: Iterable[str]) -> None:
        self._updated = True
        for holder in holders:
            for weight in self._by_holder.get(holder, ()):
                if mask := held.mask_of(weight):
                    with self.layout.writing(weight, mask.part, mask.keep) as copies:
                        for copy, keep in copies:
                            held.zero_pruned(copy, keep)
                elif self._learned:
                    share = self._decay * _innermost(self._optimizer).get_lr()
                    self._learned.decay(weight, self.layout, self._learned_parts[id(weight)], share)

    def _step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For optimizers that write to weights by a way of their own, as L-BFGS does."""
        self._take_over_masks()
        self._updated = False
        if closure := kwargs.pop("closure", args[0] if args and callable(args[0]) else None):
            args = (lambda: self._evaluate_masked(closure), *args[1:])
        with replaced(self, "_checked", True):
            result = step(*args, **kwargs)
        if closure or not self._updated:
            self._mask(self._by_holder)
        return result

    def _evaluate_masked(self, closure: Callable[[], Any]) -> Any:
        """A line search must see the sparse model, and find no slope along pruned weights."""
        self._mask(self._by_holder)
        loss = closure()
        for weight, mask in self._masked():
            if weight.grad is not None:
                held.zero_pruned(weight.grad, mask.keep)
        return loss
