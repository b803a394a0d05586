"""`use_casual_mask`: skip building the attention mask, which makes the host wait for the device.

PaddleNLP's switch is an environment variable that makes a model discard whatever mask it is given. Here it
is set for one forward pass at a time, and only when the batch needs no more than causal attention.
"""

import os

import paddle
from paddle import nn
from paddlenlp.transformers import LlamaModel, Qwen2Model
from paddlenlp.utils.log import logger

from ...errors import ASPError
from ...runtime.outputs import IGNORED_LABEL, inputs_by_name
from ...runtime.patching import layers_in

_SWITCH = "USE_CASUAL_MASK"


def skip_causal_masks(model: nn.Layer, traced: bool) -> None:
    """Make `model` skip the mask for each batch that needs none, or warn that it cannot.

    `traced` says that the model goes through `to_static`.
    """
    backbones = layers_in(model, (LlamaModel, Qwen2Model))
    if not backbones:
        _warn(f"{type(model).__name__} does not support it; Llama and Qwen2 do, outside a pipeline")
    elif getattr(backbones[0].config, "alibi", False):
        _warn("ALiBi needs the attention mask")
    elif traced:
        _warn("a to_static graph cannot choose batch by batch")
    elif not getattr(model, "asp_causal_mask", False):
        model.asp_causal_mask = True
        _Switch(model, backbones[0])


def _warn(obstacle: str) -> None:
    logger.warning(f"use_casual_mask is ignored: {obstacle}.")


class _Switch:
    """Sets the variable before each forward pass of the backbone, and restores it afterwards.

    It uses forward hooks, which follow a deep copy of the model. A wrapped `forward` would not.
    """

    def __init__(self, model: nn.Layer, backbone: nn.Layer) -> None:
        self._config = backbone.config
        self._labels: paddle.Tensor | None = None
        self._users_value = os.environ.get(_SWITCH)
        if model is not backbone:
            model.register_forward_pre_hook(self._note_labels, with_kwargs=True)
        backbone.register_forward_pre_hook(self._set, with_kwargs=True)
        backbone.register_forward_post_hook(self._restore, always_call=True)

    def _note_labels(self, model: nn.Layer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self._labels = inputs_by_name(model, args, kwargs).get("labels")

    def _set(self, backbone: nn.Layer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self._users_value = os.environ.get(_SWITCH)
        inputs = inputs_by_name(backbone, args, kwargs)
        packed = inputs.get("attn_mask_startend_row_indices") is not None
        if packed and not self._config.use_flash_attention:
            raise ASPError("attn_mask_startend_row_indices needs use_flash_attention. Else pass a mask.")
        os.environ[_SWITCH] = str(not packed and self._causal_is_enough(inputs))

    def _restore(self, *_: object) -> None:
        self._labels = None
        os.environ.pop(_SWITCH, None)
        if self._users_value is not None:
            os.environ[_SWITCH] = self._users_value

    def _causal_is_enough(self, inputs: dict[str, paddle.Tensor]) -> bool:
        """Return whether the batch has no cache, and has padding only on the right and without labels."""
        cache = inputs.get("past_key_values")
        if cache and cache[0] is not None:
            return False
        mask = inputs.get("attention_mask")
        if mask is None:
            return True
        if mask.ndim != 2:
            return False
        real = mask.astype("bool")
        if mask.shape[1] == 1:
            return bool(real.all())
        needs_mask = (real[:, 1:] & ~real[:, :-1]).any()
        # No real token sees padding that follows it. The padded positions' own outputs do change.
        if self._labels is not None and self._labels.shape == mask.shape:
            has_label = self._labels != getattr(self._config, "ignore_index", IGNORED_LABEL)
            needs_mask = needs_mask | (has_label & ~real).any()
        # This is the only value that the host waits for.
        return not needs_mask
