"""Rejecting the adapters that cannot be masked. With one, a layer would compute with a dense weight."""

import re
from collections.abc import Iterable
from typing import Any

import paddle
from paddle import nn

from ..errors import ASPError
from ..pruning.mask_state import mask_of
from .classes import ADAPTERS, Around

_CONTAINERS = (nn.Sequential, nn.LayerList, nn.LayerDict)


def check_adapters(
    model: nn.Layer, pruned: Iterable[paddle.Tensor], included: Iterable[paddle.Tensor]
) -> None:
    """Raise if one of the `pruned` weights has an adapter that is not PaddleNLP's LoRA.

    Factors that lie beside a frozen layer may also come after it, which is harmless. Only the user can tell,
    so they are accepted for an `included` weight.
    """
    vouched_for = set(map(id, included))
    ids = set(map(id, (*pruned, *filter(mask_of, model.parameters()))))
    layers = dict(model.named_sublayers(include_self=True))
    for name, layer in layers.items():
        if id(getattr(layer, "weight", None)) not in ids or _is_lora(layer):
            continue
        if _has_factors(layer, layer.weight) or (layer.weight.stop_gradient and _trains_more(layer)):
            raise _cannot_mask(type(layer).__name__, name)
        parent = name.rpartition(".")[0]
        may_be_wrapped = parent and layer.weight.stop_gradient and id(layer.weight) not in vouched_for
        if may_be_wrapped and _has_factors(layers[parent], layer.weight):
            error = _cannot_mask(type(layers[parent]).__name__, parent)
            raise ASPError(f"{error} If the adapter only follows the layer, name that weight in include.")


def reject_on_pruned_layer(replace: Around, owner: Any, model: nn.Layer, name: str, *args: Any) -> Any:
    """Wrap the method with which a `LoKrModel` or a `VeRAModel` replaces the layer `name`."""
    if mask_of(getattr(dict(model.named_sublayers())[name], "weight", None)):
        raise _cannot_mask(type(owner).__name__, name)
    return replace(owner, model, name, *args)


def _is_lora(layer: nn.Layer) -> bool:
    """A subclass with a `forward` of its own is another kind of adapter."""
    return any(type(layer).forward is known.forward for known in ADAPTERS)


def _trains_more(layer: nn.Layer) -> bool:
    bias = getattr(layer, "bias", None)
    return any(not param.stop_gradient and param is not bias for param in layer.parameters())


def _has_factors(layer: nn.Layer, weight: paddle.Tensor) -> bool:
    """Return whether the only other matrices of `layer` are two low-rank factors of the shape of `weight`."""
    factors = [param for param in layer.parameters() if param.ndim > 1 and param is not weight]
    # An activation makes them a bottleneck adapter, as in Houlsby et al.
    has_activation = any(type(child).__module__.endswith(".activation") for child in layer.sublayers())
    if isinstance(layer, _CONTAINERS) or has_activation or len(factors) != 2:
        return False
    rank = min(factors[0].shape)
    sizes = sorted(size for factor in factors for size in factor.shape)
    return rank < min(weight.shape) and sizes == sorted([rank, rank, *weight.shape])


def _cannot_mask(class_name: str, layer_name: str) -> ASPError:
    kind = re.sub(r"^(LoKr|VeRA).*", r"\1", class_name)
    return ASPError(
        f"The {kind} adapter on {layer_name or 'the model'} cannot be masked, so the layer would compute "
        "with a dense weight. Use PaddleNLP's LoRA, or leave that weight unpruned."
    )
