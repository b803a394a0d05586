"""Running a model's own layers on other weights, without touching its parameters or their gradient hooks."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle
from paddle import nn

from .patching import replaced

Provide = Callable[[paddle.Tensor], paddle.Tensor]
"""Returns the value to compute with for a weight."""


class _Lookup(OrderedDict[str, paddle.Tensor]):
    """A layer's parameters, where `layer.weight` gives a substitute and `layer.parameters()` the original."""

    def __init__(self, parameters: dict[str, paddle.Tensor], provide: Provide) -> None:
        super().__init__(dict.items(parameters))
        self._base = parameters
        self._provide = provide

    def __getitem__(self, name: str) -> paddle.Tensor | None:
        parameter = self._base[name]
        if parameter is None:
            return None
        value = self._provide(parameter)
        # Tensor-parallel layers ask their weight whether it is split.
        value.is_distributed = getattr(parameter, "is_distributed", False)
        return value

    def items(self) -> Any:
        return self._base.items()

    def values(self) -> Any:
        return self._base.values()


@contextmanager
def substituted(layers: Iterable[nn.Layer], provide: Provide) -> Iterator[None]:
    """Give `provide(parameter)` to each of `layers` wherever it reads one of its own parameters."""
    before = [(vars(layer), layer._parameters) for layer in layers if layer._parameters]
    for attributes, parameters in before:
        attributes["_parameters"] = _Lookup(parameters, provide)
    try:
        yield
    finally:
        for attributes, parameters in before:
            attributes["_parameters"] = parameters


@contextmanager
def evaluating_with(model: nn.Layer, provide: Provide) -> Iterator[None]:
    """Put `model` in evaluation mode, on the weights that `provide` gives."""
    layers = model.sublayers(include_self=True)
    with substituted(layers, provide), ExitStack() as stack:
        for layer in layers:
            # A recompute would run each hook twice, and a cache would differ from block to block.
            # Where a caller does ask for a cache, the fused rotary kernel would refuse it.
            switches = [(layer, name) for name in ("training", "enable_recompute", "use_fused_rope")]
            for owner, name in *switches, (vars(layer).get("config"), "use_cache"):
                if getattr(owner, "__dict__", {}).get(name):
                    stack.enter_context(replaced(owner, name, False))
            # Stage 3 prefetches in the order of a complete training pass, which must not learn of this one.
            for name in ("_forward_pre_hooks", "_forward_post_hooks"):
                hooks = vars(layer)[name]
                if any(map(is_gathering_hook, hooks.values())):
                    others = OrderedDict(item for item in hooks.items() if not is_gathering_hook(item[1]))
                    stack.enter_context(replaced(layer, name, others))
        yield


@contextmanager
def hooked(layers: list[nn.Layer], hook: Callable[..., object], before: bool = False) -> Iterator[None]:
    """Call `hook(layer, args, kwargs, output)` after each call of one of `layers`.

    With `before`, call `hook(layer, args, kwargs)` before it. A result other than None replaces the output
    or the arguments.
    """
    register = nn.Layer.register_forward_pre_hook if before else nn.Layer.register_forward_post_hook
    handles = [register(layer, hook, with_kwargs=True) for layer in layers]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def sum_of_weights(model: nn.Layer, provide: Provide) -> float:
    """Return a number that tells one model from another of the same shape."""
    return math.fsum(float(provide(weight).detach().astype("float32").sum()) for weight in model.parameters())


def blocks_of(model: nn.Layer) -> list[nn.Layer]:
    """Return the members of the outermost list of layers."""
    return next((list(layer) for layer in model.sublayers() if isinstance(layer, nn.LayerList)), [])


def is_gathering_hook(hook: Callable[..., object]) -> bool:
    """Return whether `hook` is one by which sharding stage 3 gathers or releases a layer's weights."""
    return getattr(hook, "__qualname__", "").startswith("GroupShardedStage3")
