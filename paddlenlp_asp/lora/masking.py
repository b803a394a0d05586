"""LoRA on a pruned weight: the adapter's update is masked, in training and in merging alike.

PaddleNLP's classes are wrapped when the process first has a pruned model. A layer whose weight is not pruned
computes as it always did.
"""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddlenlp.utils.log import logger

from ..errors import ASPError
from ..files import read_optional_json
from ..masks import Pattern
from ..masks.arrays import to_host
from ..masks.weights import has_pattern
from ..metadata import KEY, config_of, is_rotated, model_metadata, set_metadata
from ..pruning import mask_state
from ..pruning.attention import attentions_in
from ..pruning.selection import reduction_axis
from ..runtime.layers import substituted
from ..runtime.patching import replaced
from ..runtime.tensors import as_tensor
from .classes import ADAPTERS, Around, delta_weight, wrap_lora_classes, wrap_other_adapters
from .prefix import check_prefixes
from .unsupported import reject_on_pruned_layer

# This key of the metadata says that a model's adapters are masked. It is saved in their config.json.
_MASKED = "masked_adapters"
# This one tells their base from another with the same mask, such as the same model before `recover`.
_CORNER = "adapted_corner"
# PaddleNLP alone would apply a masked adapter without its masks. With this in the place of a setting that it
# checks and never uses, it raises an error that quotes the text.
_NOTICE = (
    "This adapter is masked (paddlenlp_asp format 1). Load its base with paddlenlp_asp.load_pretrained, or "
    "merge it with `paddlenlp-asp export BASE --adapter FOLDER`"
)


def adapters_of(model: nn.Layer) -> list[nn.Layer]:
    return [layer for layer in model.sublayers(include_self=True) if isinstance(layer, ADAPTERS)]


@functools.cache
def enable_adapter_masks() -> None:
    wrap_lora_classes(_forward, _merge, _reject_convolution, _add_adapters, _load_adapters, _save_adapters)
    wrap_other_adapters(reject_on_pruned_layer)
    check_prefixes()


def mark_masked_adapters(model: nn.Layer, pattern: Pattern | None = None) -> None:
    """Mark the adapters of weights that hold a mask or have `pattern`, and say so in the model's metadata.

    The mark is on the layer, because a weight that a stock loader has read has no mask.
    """
    for layer in adapters_of(model):
        axis = reduction_axis(layer)
        if mask_state.mask_of(layer.weight) or (pattern and has_pattern(layer.weight, pattern, axis)):
            layer.asp_masked = True
    if any(map(_is_pruned, adapters_of(model))):
        getattr(config_of(model), KEY, {}).update({_MASKED: True, _CORNER: _corner(model)})
        _add_notice(model)


def _add_notice(model: nn.Layer) -> None:
    if hasattr(model, "lora_config"):
        model.lora_config = replace(model.lora_config, enable_lora_list=_NOTICE)


def without_notice(lora_config: Any) -> Any:
    has_notice = lora_config.enable_lora_list == _NOTICE
    return replace(lora_config, enable_lora_list=None) if has_notice else lora_config


def _corner(model: nn.Layer) -> list[list[float]]:
    """Return a few values of the first adapted weight. The first rank has them under any split or fusion."""
    layer = next(filter(_is_pruned, adapters_of(model)))
    if layer.merged or layer.weight.ndim != 2 or layer.weight.is_dist():
        return []
    return to_host(layer.weight.detach()[:8, :4].astype("float32")).tolist()


def check_base(model: nn.Layer, adapter: Path) -> None:
    """Raise if the adapter in that folder does not fit the weights of `model`."""
    if not was_masked(adapter):
        return _check_heads(model, adapter)
    if not any(map(_is_pruned, adapters_of(model))):
        raise ASPError(f"{adapter} was trained on a pruned model, and this one is dense. Load that model.")
    saved = read_optional_json(adapter / "config.json").get(KEY, {}).get(_CORNER)
    if saved and paddle.distributed.get_rank() == 0:
        own = np.array(_corner(model))[: len(saved), : len(saved[0])]
        # Training may have held the weights in half precision.
        if own.shape != np.shape(saved) or not np.allclose(own, saved, rtol=2**-7, atol=1e-7):
            raise ASPError(
                f"{adapter} was trained on other weights than these. Give the model that it was added to."
            )


def check_lora_config(model: nn.Layer, config: Any = None) -> None:
    config = config or getattr(model, "lora_config", None)
    for name in ("pissa", "loraga"):
        if getattr(config, name, False):
            raise ASPError(f"LoRA with {name} rewrites the pruned weights and makes them dense: turn it off.")


def _add_adapters(init: Around, self: Any, model: nn.Layer, lora_config: Any) -> None:
    metadata = model_metadata(model)
    if metadata or any(map(mask_state.mask_of, model.parameters())):
        check_lora_config(model, lora_config)
    init(self, model, without_notice(lora_config))
    mark_masked_adapters(self, metadata.settings.pattern if metadata else None)


def was_masked(adapter: Path) -> bool:
    """Return whether the files of the adapter in that folder say that it was trained with masks."""
    if read_optional_json(adapter / "lora_config.json").get("enable_lora_list") == _NOTICE:
        return True
    metadata = read_optional_json(adapter / "config.json").get(KEY)
    return isinstance(metadata, dict) and _MASKED in metadata


def _save_adapters(save: Around, model: nn.Layer, *args: Any, **kwargs: Any) -> Any:
    # The model inside may have been pruned by itself, where the LoRA config is out of reach.
    if any(map(_is_pruned, adapters_of(model))):
        _add_notice(model)
    return save(model, *args, **kwargs)


def _load_adapters(load: Around, cls: type, model: nn.Layer, lora_path: str, **kwargs: Any) -> Any:
    """Load adapters so that they compute as they were trained, with or without masks."""
    loaded = load(cls, model, lora_path, **kwargs)
    check_base(loaded, Path(lora_path))
    if not was_masked(Path(lora_path)) and any(map(_is_pruned, adapters_of(loaded))):
        logger.warning(f"{lora_path} was trained without masks, so merging makes the pruned weights dense.")
        for layer in adapters_of(loaded):
            layer.asp_masked = False
            mask_state.attach_mask(layer.weight, None)
        set_metadata(loaded, None)
        loaded.lora_config = without_notice(loaded.lora_config)
    return loaded


def _check_heads(model: nn.Layer, adapter: Path) -> None:
    """Raise if an adapter from a dense base meets attention heads that pruning has rotated."""
    layers = [layer for found in attentions_in(model) for layer in (found.value, found.output)]
    was_rotated = read_optional_json(adapter / "config.json").get(KEY, {}).get("rotated")
    if is_rotated(model) and not was_rotated and any(isinstance(layer, ADAPTERS) for layer in layers):
        raise ASPError(
            f"{adapter} adapts a dense model's value or output projections, which pruning has rotated. "
            "Merge it into its dense base, and prune the result."
        )


def _reject_convolution(original: Around, layer: nn.Layer, *args: Any, **kwargs: Any) -> Any:
    if _is_pruned(layer):
        raise ASPError("A LoRA adapter on a pruned convolution cannot be masked: exclude that weight.")
    return original(layer, *args, **kwargs)


def _is_pruned(layer: nn.Layer) -> bool:
    return getattr(layer, "asp_masked", False) or mask_state.mask_of(layer.weight) is not None


def _forward(original: Around, layer: Any, inputs: paddle.Tensor, *args: Any, **kwargs: Any) -> Any:
    if layer.merged or layer.disable_lora or not _is_pruned(layer):
        return original(layer, inputs, *args, **kwargs)
    weight, update = layer.weight, _masked_update(layer)

    def linear(values: paddle.Tensor, matrix: paddle.Tensor, biased: bool) -> Any:
        def provide(parameter: paddle.Tensor) -> paddle.Tensor:
            return matrix if parameter is weight else parameter if biased else paddle.zeros_like(parameter)

        with substituted([layer], provide), replaced(layer, "disable_lora", True):
            return original(layer, values, *args, **kwargs)

    if layer.training and isinstance(layer.lora_dropout, nn.Dropout):
        return linear(inputs, weight, True) + linear(layer.lora_dropout(inputs), update, False)
    return linear(inputs, weight + update, True)


def _merge(original: Around, layer: Any, merged: bool) -> None:
    if layer.merged == merged or not _is_pruned(layer):
        return original(layer)
    with paddle.no_grad():
        keep, update = _mask(layer.weight), _masked_update(layer).astype("float32")
        values = layer.weight.astype("float32") + (update if merged else -update)
        mask_state.write(layer.weight, values)
        mask_state.zero_pruned(layer.weight, keep.flatten())
        mask_state.mark_kept_zeros(layer.weight, keep.flatten())
    layer.merged = merged


def _mask(weight: paddle.Tensor) -> paddle.Tensor:
    """Read the mask from the weight, which is frozen and unsharded even if the attached mask is a shard."""
    return as_tensor(mask_state.present(weight)).reshape(weight.shape)


def _masked_update(layer: Any) -> paddle.Tensor:
    update = delta_weight(layer)
    return (update * _mask(layer.weight).astype(update.dtype)).astype(layer.weight.dtype)
