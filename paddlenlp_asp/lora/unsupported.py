"""Rejecting the adapters that cannot be masked. With one, a layer would compute with a dense weight."""

import re

import paddle
from paddle import nn
from paddlenlp.peft import LoRAConfig

from ..errors import ASPError
from ..pruning.mask_state import mask_of
from ..pruning.names import first_match
from ..pruning.selection import Candidate
from .masking import ADAPTERS


def check_lora_config(config: LoRAConfig | None) -> None:
    """Raise if `config` asks for an initialisation that writes to the base weights."""
    for name in ("pissa", "loraga"):
        if getattr(config, name, False):
            raise ASPError(f"LoRA with {name} rewrites the pruned weights and makes them dense: turn it off.")


def check_adapters(model: nn.Layer, chosen: list[Candidate], include: tuple[str, ...]) -> None:
    """Raise if a weight that is `chosen`, or pruned already, has an adapter that is not PaddleNLP's LoRA.

    Factors that lie beside a frozen layer may also come after it, which is harmless. Only the user can tell,
    so they are accepted for a weight that the `include` globs name.
    """
    check_lora_config(getattr(model, "lora_config", None))
    pruned = {candidate.weight for candidate in chosen}.union(filter(mask_of, model.parameters()))
    included = {candidate.weight for candidate in chosen if first_match(include, [candidate.name])}
    layers = dict(model.named_sublayers(include_self=True))
    for name, layer in layers.items():
        weight = getattr(layer, "weight", None)
        if not isinstance(weight, paddle.Tensor) or weight not in pruned or _is_lora(layer):
            continue
        if _has_factors(layer, weight) or (weight.stop_gradient and _trains_more_than_bias(layer)):
            raise _cannot_mask(layer, name)
        parent = name.rpartition(".")[0]
        if (
            parent
            and weight.stop_gradient
            and weight not in included
            and _has_factors(layers[parent], weight)
        ):
            error = _cannot_mask(layers[parent], parent)
            raise ASPError(f"{error} If the adapter only follows the layer, name that weight in include.")


def reject_on_pruned_layer(owner: nn.Layer, model: nn.Layer, name: str, *_: object) -> None:
    """Raise before a `LoKrModel` or a `VeRAModel` puts its adapter on the layer `name`, if that is pruned."""
    layer = dict(model.named_sublayers())[name]
    if mask_of(getattr(layer, "weight", None)):
        raise _cannot_mask(owner, name)


def _is_lora(layer: nn.Layer) -> bool:
    """Return whether `layer` computes as LoRA does. A subclass with a `forward` of its own does not."""
    return any(type(layer).forward is known.forward for known in ADAPTERS)


def _trains_more_than_bias(layer: nn.Layer) -> bool:
    bias = getattr(layer, "bias", None)
    return any(not param.stop_gradient and param is not bias for param in layer.parameters())


def _has_factors(layer: nn.Layer, weight: paddle.Tensor) -> bool:
    """Return whether the only other matrices of `layer` are two low-rank factors of the shape of `weight`."""
    factors = [param for param in layer.parameters() if param.ndim > 1 and param is not weight]
    # An activation makes them a bottleneck adapter, as in Houlsby et al.
    has_activation = any(type(child).__module__.endswith(".activation") for child in layer.sublayers())
    if isinstance(layer, (nn.Sequential, nn.LayerList, nn.LayerDict)) or has_activation or len(factors) != 2:
        return False
    rank = min(factors[0].shape)
    sizes = sorted(size for factor in factors for size in factor.shape)
    return rank < min(weight.shape) and sizes == sorted([rank, rank, *weight.shape])


def _cannot_mask(adapter: nn.Layer, layer_name: str) -> ASPError:
    kind = re.sub(r"^(LoKr|VeRA).*", r"\1", type(adapter).__name__)
    return ASPError(
        f"The {kind} adapter on {layer_name or 'the model'} cannot be masked, so the layer would compute "
        "with a dense weight. Use PaddleNLP's LoRA, or leave that weight unpruned."
    )
