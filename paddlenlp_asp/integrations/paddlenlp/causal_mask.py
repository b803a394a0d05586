"""`use_casual_mask`: skip building the attention mask, which makes the host wait for the device.

PaddleNLP's switch is an environment variable that makes a model discard whatever mask it is given. Here it
is set for one forward pass at a time, and only when the batch needs no more than causal attention.
"""

import os
from typing import Any

from paddle import nn
from paddlenlp.transformers import LlamaModel, Qwen2Model
from paddlenlp.utils.log import logger

from ...errors import ASPError
from ...runtime.outputs import inputs_by_name

_SWITCH = "USE_CASUAL_MASK"
_SUPPORTED = (LlamaModel, Qwen2Model)


def skip_causal_masks(model: nn.Layer, traced: bool = False) -> None:
    layers = model.sublayers(include_self=True)
    backbone = next((layer for layer in layers if isinstance(layer, _SUPPORTED)), None)
    if backbone is None:
        obstacle = f"{type(model).__name__} does not support it; Llama and Qwen2 do, outside a pipeline"
    elif getattr(backbone.config, "alibi", False):
        obstacle = "ALiBi needs the attention mask"
    elif traced:
        obstacle = "a to_static graph cannot choose batch by batch"
    else:
        if not getattr(model, "asp_causal_mask", False):
            model.asp_causal_mask = True
            _Switch(model, backbone)
        return
    logger.warning(f"use_casual_mask is ignored: {obstacle}.")


class _Switch:
    """Forward hooks, which unlike a wrapped `forward` follow a deep copy of the model."""

    def __init__(self, model: nn.Layer, backbone: nn.Layer) -> None:
        self._config = backbone.config
        self._labels: Any = None
        self._outside = os.environ.get(_SWITCH)
        if model is not backbone:
            model.register_forward_pre_hook(self._note_labels, with_kwargs=True)
        backbone.register_forward_pre_hook(self._set, with_kwargs=True)
        backbone.register_forward_post_hook(self._restore, always_call=True)

    def _note_labels(self, model: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._labels = inputs_by_name(model, args, kwargs).get("labels")

    def _set(self, backbone: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._outside = os.environ.get(_SWITCH)
        inputs = inputs_by_name(backbone, args, kwargs)
        packed = inputs.get("attn_mask_startend_row_indices") is not None
        if packed and not self._config.use_flash_attention:
            raise ASPError("attn_mask_startend_row_indices needs use_flash_attention. Else pass a mask.")
        os.environ[_SWITCH] = str(not packed and self._causal_is_enough(inputs))

    def _restore(self, *_: Any) -> None:
        self._labels = None
        os.environ.pop(_SWITCH, None)
        if self._outside is not None:
            os.environ[_SWITCH] = self._outside

    def _causal_is_enough(self, inputs: dict[str, Any]) -> bool:
        cache, mask = inputs.get("past_key_values"), inputs.get("attention_mask")
        if cache and cache[0] is not None:
            return False
        if mask is None:
            return True
        if mask.ndim != 2:
            return False
        real = mask.astype("bool")
        # No real token sees padding that follows it. The padded positions' own outputs do change.
        wrong = (real[:, 1:] & ~real[:, :-1]).any() if mask.shape[1] > 1 else ~real.all()
        if self._labels is not None and self._labels.shape == mask.shape:
            wrong = wrong | (~real & (self._labels != getattr(self._config, "ignore_index", -100))).any()
        return not wrong
