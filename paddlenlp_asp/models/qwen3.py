"""Qwen3, which PaddleNLP lacks: a Qwen2 without biases, with a norm on each head's queries and keys."""

import functools
from collections.abc import Callable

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
    """Qwen2's config with a size for the heads. Making one has Qwen2's blocks follow it."""

    model_type = "qwen3"

    def __init__(self, head_dim: int = 128, **settings: object) -> None:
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
    """An RMS norm over each head of the queries or of the keys."""

    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        self._epsilon = config.rms_norm_eps
        self._is_split = config.tensor_parallel_degree > 1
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

    def after_projection(self, _layer: nn.Layer, _inputs: object, states: paddle.Tensor) -> paddle.Tensor:
        """Normalise a projection's output, as its forward hook."""
        return self(states)


class _Attention(modeling.Qwen2Attention):
    """Qwen2's attention, with the norms after its projections of the queries and the keys."""

    def forward(self, *args: object, **kwargs: object) -> object:
        # An adapter may have replaced a projection, so the hooks go on at each call.
        query_hook = self.q_proj.register_forward_post_hook(self.q_norm.after_projection)
        key_hook = self.k_proj.register_forward_post_hook(self.k_norm.after_projection)
        try:
            return super().forward(*args, **kwargs)
        finally:
            query_hook.remove()
            key_hook.remove()


@functools.cache
def _build_attention_as_qwen3() -> None:
    """Make Qwen2's attention turn into Qwen3's when it is built with Qwen3's config.

    Qwen2's blocks name their class of attention, so a subclass of the model cannot choose another.
    """

    def build(
        original: Callable[..., None],
        attention: nn.Layer,
        config: Qwen2Config,
        *args: object,
        **kwargs: object,
    ) -> None:
        original(attention, config, *args, **kwargs)
        if config.model_type != Qwen3Config.model_type:
            return
        if config.fuse_attention_qkv:
            raise ASPError("Qwen3 has no fused attention: set fuse_attention_qkv to false.")
        attention.__class__ = _Attention
        attention.q_proj.bias = None
        attention.k_proj.bias = None
        attention.v_proj.bias = None
        attention.q_norm = _HeadNorm(config)
        attention.k_norm = _HeadNorm(config)

    follow_head_size()
    wrap(modeling.Qwen2Attention, "__init__", build)
