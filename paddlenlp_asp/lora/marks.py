"""Marking masked adapters, in memory and in their files, so that each loads only as it was trained.

Upstream fault: PaddleNLP loads an adapter on any base of the right shape, and would apply it without masks.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddlenlp.peft import LoKrModel, LoRAConfig, LoRAModel, VeRAModel
from paddlenlp.utils.log import logger

from ..errors import ASPError
from ..files import Json, read_optional_json
from ..masks import Pattern
from ..masks.arrays import to_host
from ..masks.weights import has_pattern
from ..metadata import KEY, config_of, is_rotated, model_metadata, set_metadata
from ..pruning.attention import attentions_in
from ..pruning.mask_state import attach_mask, mask_of
from ..pruning.selection import reduction_axis
from ..runtime.patching import run_before, wrap
from .masking import ADAPTERS, adapters_of, is_masked, mask_updates
from .prefix import check_prefixes
from .unsupported import check_lora_config, reject_on_pruned_layer

# This key of the metadata says that a model's adapters are masked. It is saved in their config.json.
_MASKED = "masked_adapters"
# This one tells their base from another with the same mask, such as the same model before `recover`.
_CORNER = "adapted_corner"
# This text goes in a setting that PaddleNLP checks and never uses. Without our patches, its loader then
# raises an error that quotes the text.
_NOTICE = (
    "This adapter is masked (paddlenlp_asp format 1). Load its base with paddlenlp_asp.load_pretrained, or "
    "merge it with `paddlenlp-asp export BASE --adapter FOLDER`"
)


@functools.cache
def enable_adapter_masks() -> None:
    """Patch PaddleNLP's adapter classes. Call it when the process first has a pruned model."""
    mask_updates()
    wrap(LoRAModel, "__init__", _add_adapters)
    wrap(LoRAModel, "from_pretrained", _load_adapters)
    run_before(LoRAModel, "save_pretrained", _add_notice)
    for cls in (LoKrModel, VeRAModel):
        run_before(cls, "_find_and_replace_module", reject_on_pruned_layer)
    check_prefixes()


def mark_masked_adapters(model: nn.Layer, pattern: Pattern | None = None) -> None:
    """Mark the adapters of weights that hold a mask or have `pattern`, and say so in the model's metadata.

    The mark is on the layer, because a weight that a stock loader has read has no mask.
    """
    for layer in adapters_of(model):
        if mask_of(layer.weight) or (pattern and has_pattern(layer.weight, pattern, reduction_axis(layer))):
            layer.asp_masked = True
    if _masked_adapters(model):
        getattr(config_of(model), KEY, {}).update({_MASKED: True, _CORNER: _corner(model)})
        if hasattr(model, "lora_config"):
            _add_notice(model)


def was_masked(adapter: Path) -> bool:
    """Return whether the files of the adapter in that folder say that it was trained with masks."""
    has_notice = read_optional_json(adapter / "lora_config.json").get("enable_lora_list") == _NOTICE
    return has_notice or _MASKED in _saved_metadata(adapter)


def check_base(model: nn.Layer, adapter: Path) -> None:
    """Raise if the adapter in that folder does not fit the weights of `model`."""
    metadata = _saved_metadata(adapter)
    if not was_masked(adapter):
        if is_rotated(model) and not metadata.get("rotated") and _adapts_attention_values(model):
            raise ASPError(
                f"{adapter} adapts a dense model's value or output projections, which pruning has rotated. "
                "Merge it into its dense base, and prune the result."
            )
        return
    if not _masked_adapters(model):
        raise ASPError(f"{adapter} was trained on a pruned model, and this one is dense. Load that model.")
    saved = metadata.get(_CORNER)
    if saved and paddle.distributed.get_rank() == 0:
        own = np.array(_corner(model))[: len(saved), : len(saved[0])]
        # Training may have held the weights in half precision.
        if own.shape != np.shape(saved) or not np.allclose(own, saved, rtol=2**-7, atol=1e-7):
            raise ASPError(
                f"{adapter} was trained on other weights than these. Give the model that it was added to."
            )


def without_notice(config: LoRAConfig) -> LoRAConfig:
    """Return `config` in the form that PaddleNLP accepts."""
    if config.enable_lora_list == _NOTICE:
        return replace(config, enable_lora_list=None)
    return config


def _add_adapters(
    init: Callable[..., None], self: LoRAModel, model: nn.Layer, lora_config: LoRAConfig
) -> None:
    """Build a `LoRAModel`, and mark the adapters of its pruned weights."""
    metadata = model_metadata(model)
    if metadata or any(map(mask_of, model.parameters())):
        check_lora_config(lora_config)
    init(self, model, without_notice(lora_config))
    pattern = metadata.settings.pattern if metadata else None
    mark_masked_adapters(self, pattern)


def _load_adapters(
    load: Callable[..., LoRAModel], cls: type, model: nn.Layer, lora_path: str, **kwargs: object
) -> LoRAModel:
    """Load adapters so that they compute as they were trained, with or without masks."""
    loaded = load(cls, model, lora_path, **kwargs)
    folder = Path(lora_path)
    check_base(loaded, folder)
    if not was_masked(folder) and _masked_adapters(loaded):
        logger.warning(f"{lora_path} was trained without masks, so merging makes the pruned weights dense.")
        for layer in adapters_of(loaded):
            layer.asp_masked = False
            attach_mask(layer.weight, None)
        set_metadata(loaded, None)
        loaded.lora_config = without_notice(loaded.lora_config)
    return loaded


def _masked_adapters(model: nn.Layer) -> list[nn.Layer]:
    return list(filter(is_masked, adapters_of(model)))


def _add_notice(model: LoRAModel, *_: object, **__: object) -> None:
    """Mark the config of masked adapters. A save does so too: the model inside may have been pruned alone."""
    if _masked_adapters(model):
        model.lora_config = replace(model.lora_config, enable_lora_list=_NOTICE)


def _corner(model: nn.Layer) -> list[list[float]]:
    """Return a few values of the first adapted weight. The first rank has them under any split or fusion."""
    layer = _masked_adapters(model)[0]
    if layer.merged or layer.weight.ndim != 2 or layer.weight.is_dist():
        return []
    return to_host(layer.weight.detach()[:8, :4].astype("float32")).tolist()


def _saved_metadata(adapter: Path) -> Json:
    """Return the `asp` key that was saved with an adapter, or an empty one."""
    metadata = read_optional_json(adapter / "config.json").get(KEY)
    return metadata if isinstance(metadata, dict) else {}


def _adapts_attention_values(model: nn.Layer) -> bool:
    """Return whether a value or an output projection has an adapter."""
    return any(
        isinstance(attention.value, ADAPTERS) or isinstance(attention.output, ADAPTERS)
        for attention in attentions_in(model)
    )
