"""Qwen3, which PaddleNLP lacks: a Qwen2 without biases, with a norm on each head's queries and keys."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu.mp_ops import _c_identity
from paddlenlp.transformers.qwen2 import modeling, modeling_pp
from paddlenlp.transformers.qwen2.configuration import Qwen2Config

from ..errors import ASPError
from ..patches.head_size import follow_head_size
from ..runtime.patching import wrap


class Qwen3Config(Qwen2Config):
    model_type = "qwen3"

    def __init__(self, head_dim: int = 128, **settings: Any) -> None:
        super().__init__(**settings)
        self.head_dim = head_dim
        _build_attention_as_qwen3()


class Qwen3Model(modeling.Qwen2Model):
    config_class = Qwen3Config


class Qwen3ForCausalLM(modeling.Qwen2ForCausalLM):
    config_class = Qwen3Config


class Qwen3ForCausalLMPipe(modeling_pp.Qwen2ForCausalLMPipe):
    config_class = Qwen3Config


class Qwen3ForSequenceClassification(modeling.Qwen2ForSequenceClassification):
    config_class = Qwen3Config


class _HeadNorm(nn.Layer):
    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        self._epsilon, self._is_split = config.rms_norm_eps, config.tensor_parallel_degree > 1
        self.weight = self.create_parameter(
            [config.head_dim], default_initializer=nn.initializer.Constant(1.0)
        )

    def forward(self, states: paddle.Tensor) -> paddle.Tensor:
        weight = self.weight
        if self._is_split:
            # Each rank has some of the heads, so the weight's gradient is their sum.
            weight = _c_identity(weight, fleet.get_hybrid_communicate_group().get_model_parallel_group())
        with paddle.amp.auto_cast(False):
            heads = states.astype("float32").reshape([-1, weight.shape[0]])
            heads = heads * paddle.rsqrt(heads.square().mean(-1, keepdim=True) + self._epsilon)
            return (heads * weight.astype("float32")).reshape(states.shape).astype(states.dtype)


class _Attention(modeling.Qwen2Attention):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # An adapter may have replaced a projection, so the hooks go on at each call.
        with ExitStack() as stack:
            for layer, norm in ((self.q_proj, self.q_norm), (self.k_proj, self.k_norm)):
                stack.callback(
                    layer.register_forward_post_hook(lambda *call, norm=norm: norm(call[-1])).remove
                )
            return super().forward(*args, **kwargs)


@functools.cache
def _build_attention_as_qwen3() -> None:
    """Qwen2's blocks name their class of attention, so a subclass of the model cannot choose another."""

    def build(original: Callable[..., None], attention: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        original(attention, config, *args, **kwargs)
        if config.model_type != Qwen3Config.model_type:
            return
        if config.fuse_attention_qkv:
            raise ASPError("Qwen3 has no fused attention: set fuse_attention_qkv to false.")
        attention.__class__ = _Attention
        attention.q_proj.bias = attention.k_proj.bias = attention.v_proj.bias = None
        attention.q_norm, attention.k_norm = _HeadNorm(config), _HeadNorm(config)

    follow_head_size()
    wrap(modeling.Qwen2Attention, "__init__", build)
