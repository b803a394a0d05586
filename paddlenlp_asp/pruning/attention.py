"""The value and output projections of attention, which `reconstruct` rotates together."""

from collections.abc import Iterator
from dataclasses import dataclass

from paddle import nn

_PROJECTIONS = ("v_proj", "o_proj"), ("v_proj", "out_proj"), ("v", "o")


@dataclass(frozen=True)
class Attention:
    """An attention's value and output projections. Once they are rotated, each needs the other."""

    value: nn.Layer
    output: nn.Layer
    head_size: int


def attentions_in(model: nn.Layer) -> Iterator[Attention]:
    """Yield each attention in `model` whose head size and projections have a known name."""
    for layer in model.sublayers(include_self=True):
        head_size = getattr(layer, "head_dim", None) or getattr(layer, "attention_head_size", None)
        children = {name: child for name, child in layer.named_children() if hasattr(child, "weight")}
        for value, output in _PROJECTIONS:
            if head_size and value in children and output in children:
                yield Attention(children[value], children[output], head_size)
