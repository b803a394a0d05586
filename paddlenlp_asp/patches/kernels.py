"""Fixes the kernels that compute wrongly, and the switches with which a model chooses its kernels.

- `use_fused_rms_norm` and `use_fast_layer_norm` import extensions that no wheel has, at the first step.
- With `use_flash_attention`, Llama and Qwen2 pass a mask together with `is_causal`. Paddle then drops the
  mask, except in the flash kernel itself, which needs half precision and compute capability 8.0.
- On a CPU, the gradient through a frozen LayerNorm leaves out the norm's weight.
"""

import functools
import math
from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType

import paddle
from paddle.nn import functional
from paddle.nn.attention import SDPBackend, sdpa_kernel
from paddle.nn.layer import norm
from paddlenlp.transformers import PretrainedConfig
from paddlenlp.transformers.llama import fusion_ops
from paddlenlp.utils.log import logger
from paddlenlp.utils.tools import get_env_device

from ..runtime.patching import Overlay, patch, wrap
from .head_size import follow_head_size

# The switches that choose a GPU's kernels, and do not change what a model computes.
GPU_KERNELS = (
    "use_flash_attention",
    "use_fused_rms_norm",
    "use_fused_rope",
    "use_fused_linear",
    "use_fused_dropout_add",
)


def fix_kernel_switches(config: PretrainedConfig) -> None:
    """Make the switches in a model's `config` safe. Call it before the model is built, if you can.

    It also fixes the kernels that compute wrongly, for all models.
    """
    keep_attention_masks(fusion_ops)
    fix_frozen_layer_norm()
    if getattr(config, "head_dim", None):
        follow_head_size()
    if get_env_device() in ("npu", "xpu", "mlu", "gcu", "intel_hpu"):
        # These have fused norms of their own.
        return
    _turn_off_without(config, "use_fast_layer_norm", "fast_ln")
    is_llama = getattr(config, "model_type", "") == "llama"
    has_fast_ln = getattr(config, "use_fast_layer_norm", False)
    # Llama's fused norm takes the extension of the fast norm, if that is on.
    if not (is_llama and has_fast_ln):
        _turn_off_without(config, "use_fused_rms_norm", "fused_ln")
    if is_llama and getattr(config, "use_fused_rms_norm", False):
        # Llama's fused norm reads this switch, which its config does not define.
        config.use_fast_layer_norm = has_fast_ln


def _turn_off_without(config: PretrainedConfig, switch: str, extension: str) -> None:
    """Turn `switch` off, with a warning, if the extension that it needs is not installed."""
    if getattr(config, switch, False) and find_spec(extension) is None:
        logger.warning(f"Turning {switch} off: it needs PaddleNLP's {extension} extension built from source.")
        setattr(config, switch, False)


@functools.cache
def keep_attention_masks(module: ModuleType) -> None:
    """Make a module's attention follow its mask.

    The patch is never undone, because a recompute runs the attention long after the forward pass.
    """
    if hasattr(module, "F"):
        patch(module, "F", Overlay(functional, scaled_dot_product_attention=_attention))


def _attention(
    *inputs: paddle.Tensor, attn_mask: paddle.Tensor | None = None, **options: object
) -> paddle.Tensor:
    """Stand in for `scaled_dot_product_attention`, and put `is_causal` into the mask if there is one."""
    if attn_mask is None:
        return functional.scaled_dot_product_attention(*inputs, **options)
    if options.pop("is_causal", False):
        # The model makes a 2-D mask causal, but passes on any other as it is.
        queries = inputs[0].shape[1]
        keys = inputs[1].shape[1]
        future = paddle.ones([queries, keys], "float32").triu(keys - queries + 1).astype("bool")
        hidden = False if attn_mask.dtype == paddle.bool else -math.inf
        attn_mask = paddle.where(future, paddle.full([], hidden, attn_mask.dtype), attn_mask)
    # A mask hides all keys from left padding, and memory-efficient kernels give NaN for such rows.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return functional.scaled_dot_product_attention(*inputs, attn_mask, **options)


@functools.cache
def fix_frozen_layer_norm() -> None:
    """Make the gradient through a frozen LayerNorm right on a CPU."""
    wrap(norm, "layer_norm", _layer_norm)


def _layer_norm(
    original: Callable[..., paddle.Tensor],
    x: paddle.Tensor,
    normalized_shape: list[int],
    weight: paddle.Tensor | None,
    bias: paddle.Tensor | None,
    epsilon: float,
) -> paddle.Tensor:
    """Compute a frozen norm by `instance_norm`, whose backward pass is also five times as quick."""
    needs_gradient = paddle.in_dynamic_mode() and paddle.is_grad_enabled() and not x.stop_gradient
    if not needs_gradient or weight is None or not weight.stop_gradient or not x.place.is_cpu_place():
        return original(x, normalized_shape, weight, bias, epsilon)
    rows = functional.instance_norm(x.reshape([1, -1, math.prod(normalized_shape)]), eps=epsilon)
    # The gradient of a product that broadcasts is slow too.
    scaled = rows.reshape(x.shape) * weight.reshape(normalized_shape).expand(x.shape)
    if bias is None:
        return scaled
    return scaled + bias.reshape(normalized_shape)
