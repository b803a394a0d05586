"""Fixes `resize_token_embeddings`, which leaves an untied head and a head's bias at their old size.

A model like that saves weights that do not fit its own config, and so never loads again.
"""

from collections import defaultdict
from functools import partial
from typing import Any

import paddle
from paddle import nn
from paddlenlp.transformers import PretrainedModel

from .offload import build_without_weights, share_memory


def resize_heads_too(model: PretrainedModel) -> None:
    # Assigning the attribute would make PaddleNLP warn of an outdated patch.
    vars(model)["resize_token_embeddings"] = partial(_resize, model)


def mend_resized(model: nn.Layer) -> None:
    """Resize the head of a model whose embedding PaddleNLP has resized."""
    # Resizing leaves this attribute. A user's own class may need more than a config to be built.
    is_paddles = isinstance(model, PretrainedModel) and type(model).__module__.startswith("paddlenlp.")
    if is_paddles and "vocab_size" in vars(model) and not _is_split(model):
        backbone = set(map(id, model.base_model.parameters()))
        head = [weight for weight in model.parameters() if id(weight) not in backbone]
        if any(model.config.vocab_size not in weight.shape for weight in head):
            _fit_to_vocabulary(model)


def _resize(model: PretrainedModel, new_num_tokens: int | None = None) -> nn.Embedding:
    if _is_split(model):
        return type(model).resize_token_embeddings(model, new_num_tokens)
    # DistilBERT has no get_input_embeddings.
    embedding = next(
        layer
        for layer in model.sublayers()
        if isinstance(layer, nn.Embedding) and layer.weight.shape[0] == model.config.vocab_size
    )
    if new_num_tokens and new_num_tokens != model.config.vocab_size:
        model.config.vocab_size = model.base_model.config.vocab_size = new_num_tokens
        _fit_to_vocabulary(model)
        embedding._num_embeddings = new_num_tokens
    return embedding


def _is_split(model: PretrainedModel) -> bool:
    is_distributed = any(weight.is_dist() for weight in model.parameters())
    return is_distributed or model.config.tensor_parallel_degree > 1 or type(model).__name__.endswith("Pipe")


def _fit_to_vocabulary(model: PretrainedModel) -> None:
    """Give each weight the shape and the ties that it has in a new model of the same config."""
    with paddle.utils.unique_name.guard():
        wanted = build_without_weights(type(model), model.config).state_dict()
    own, layers = model.state_dict(), dict(model.named_sublayers(include_self=True))
    ties = defaultdict(list)
    for name in (name for name in wanted if name in own and own[name].ndim == wanted[name].ndim):
        ties[id(wanted[name])].append(name)
    for names in ties.values():
        shape = wanted[names[0]].shape
        if all(own[name].shape == shape for name in names) or model.config.vocab_size not in shape:
            continue
        weight = next((own[name] for name in names if own[name].shape == shape), own[names[0]])
        # In place, so that whatever refers to the weight still does.
        share_memory(weight, _resized(weight.detach(), shape))
        for layer, _, attribute in (name.rpartition(".") for name in names):
            setattr(layers[layer], attribute, weight)


def _resized(values: Any, shape: list[int]) -> paddle.Tensor:
    """A new token gets the mean of the others, so that it changes no prediction much until it is trained."""
    for axis, size in enumerate(shape):
        if (more := size - values.shape[axis]) > 0:
            mean = values.astype("float32").mean(axis, keepdim=True).astype(values.dtype)
            values = paddle.concat([values, *[mean] * more], axis)
        values = paddle.slice(values, [axis], [0], [size])
    return values.contiguous().clone()
