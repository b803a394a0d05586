"""Mends the switches with which PaddleNLP's models choose a GPU's kernels.

- `use_fused_rms_norm` and `use_fast_layer_norm` import extensions that no wheel has, at the first step.
- With `use_flash_attention`, Llama and Qwen2 pass a mask together with `is_causal`. Paddle then drops the
  mask, except in the flash kernel itself, which needs half precision and compute capability 8.0.
"""

import functools
from importlib.util import find_spec
from typing import Any

import paddle
from paddle.nn import functional
from paddle.nn.attention import SDPBackend, sdpa_kernel
from paddlenlp.transformers.llama import fusion_ops
from paddlenlp.utils.log import logger

from .patching import Overlay, supply


def mend_kernel_switches(config: Any) -> None:
    """Make the switches in a model's `config` safe. Call it before the model is built, if you can."""
    _keep_attention_masks()
    _turn_off_without(config, "use_fast_layer_norm", "fast_ln")
    is_llama = getattr(config, "model_type", "") == "llama"
    has_fast_ln = getattr(config, "use_fast_layer_norm", False)
    _turn_off_without(config, "use_fused_rms_norm", "fast_ln" if is_llama and has_fast_ln else "fused_ln")
    if is_llama and getattr(config, "use_fused_rms_norm", False):
        # Llama's fused norm reads this switch, which its config does not define.
        config.use_fast_layer_norm = has_fast_ln


def _turn_off_without(config: Any, switch: str, extension: str) -> None:
    if getattr(config, switch, False) and find_spec(extension) is None:
        logger.warning(
            f"Turning {switch} off: it needs PaddleNLP's {extension} extension, built from source."
        )
        setattr(config, switch, False)


@functools.cache
def _keep_attention_masks() -> None:
    """For the rest of the process, because a recompute runs the attention long after the forward pass."""
    supply(fusion_ops, "F", Overlay(functional, scaled_dot_product_attention=_attention))


def _attention(
    *inputs: paddle.Tensor, attn_mask: paddle.Tensor | None = None, **options: Any
) -> paddle.Tensor:
    if attn_mask is None:
        return functional.scaled_dot_product_attention(*inputs, **options)
    # The model has made the mask causal already. It hides all keys from left padding, and memory-efficient
    # kernels are known to give NaN for such rows.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return functional.scaled_dot_product_attention(*inputs, attn_mask, **options | {"is_causal": False})
