"""Fixes the heads of PaddleNLP's models.

- A decoder's classifier reads the wrong token.
- Some heads take or give tensors of an unusual shape.
- `resize_token_embeddings` leaves an untied head and a head's bias at their old size, so the saved model does
  not load.
"""

from collections import defaultdict
from functools import partial
from typing import Any

import paddle
from paddle import nn
from paddlenlp.transformers import PretrainedModel

from ..runtime.offload import build_without_weights, share_memory
from ..runtime.outputs import inputs_by_name


def fix_for_plain_text(model: nn.Layer) -> None:
    """Have the model take `[batch, length]`, and give logits with a last axis of classes or of one score."""
    kind = type(model).__name__
    if kind.endswith("ForMultipleChoice"):
        # Each text is then the only choice of its question.
        model.num_choices = 1
        model.register_forward_pre_hook(_as_choices, with_kwargs=True)
    elif kind.endswith("Discriminator"):
        model.register_forward_post_hook(_as_scores, with_kwargs=True)


def score_last_real_token(model: nn.Layer) -> None:
    """Fix a decoder's classifier, which finds the end of a text by the first padding id, or by their count.

    Where the padding is the end-of-text token, it would ignore all text after the first of those.
    """
    is_decoder = type(model).__name__.endswith("ForSequenceClassification") and hasattr(model, "score")
    if is_decoder and not hasattr(model, "asp_last_token"):
        model.asp_last_token = _LastToken(model)


class _LastToken:
    """Gives every position the scores of the last real token, so the model may choose whichever it likes."""

    def __init__(self, model: nn.Layer) -> None:
        self._last: paddle.Tensor | None = None
        self._pad_id = model.config.pad_token_id
        model.register_forward_pre_hook(self._find, with_kwargs=True)
        model.register_forward_post_hook(self._restore, always_call=True)
        model.score.register_forward_post_hook(self._spread)

    def _find(self, model: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs, config = inputs_by_name(model, args, kwargs), model.config
        ids, mask, self._pad_id = inputs.get("input_ids"), inputs.get("attention_mask"), config.pad_token_id
        # Qwen2 does not run without this id.
        config.pad_token_id = -1 if self._pad_id is None else self._pad_id
        # PaddleNLP's GPT pads with its end token, whatever pad_token_id says.
        padding = config.eos_token_id if config.model_type == "gpt" else config.pad_token_id
        real = None if ids is None else (ids != (padding or 0)).astype("int64")
        if mask is not None and mask.ndim == 2:
            real = mask.astype("int64") if real is None else real * mask[:, -real.shape[1] :].astype("int64")
        self._last = None if real is None else (real * paddle.arange(real.shape[1])).argmax(-1)

    def _spread(self, _layer: nn.Layer, _inputs: Any, scores: paddle.Tensor) -> paddle.Tensor:
        if self._last is None or scores.ndim != 3:
            return scores
        rows = paddle.arange(scores.shape[0])
        return (
            scores.gather_nd(paddle.stack([rows, self._last], -1)).unsqueeze(1).tile([1, scores.shape[1], 1])
        )

    def _restore(self, model: nn.Layer, *_: Any) -> None:
        model.config.pad_token_id, self._last = self._pad_id, None


def _as_choices(_: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args, {name: value.unsqueeze(1) for name, value in kwargs.items()}


def _as_scores(_: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any], logits: Any) -> Any:
    """ELECTRA squeezes its logits, so that they would pass for a choice among the tokens."""
    return logits.reshape([*kwargs["input_ids"].shape, 1]) if isinstance(logits, paddle.Tensor) else logits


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
