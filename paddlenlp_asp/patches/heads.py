"""Fixes the heads of PaddleNLP's models.

- A decoder's classifier reads the wrong token.
- Some heads take or give tensors of an unusual shape.
- `resize_token_embeddings` leaves an untied head and a head's bias at their old size, so the saved model does
  not load.
"""

from collections import defaultdict
from functools import partial

import paddle
from paddle import nn
from paddlenlp.transformers import PretrainedModel

from ..runtime.offload import build_without_weights, share_memory
from ..runtime.outputs import inputs_by_name
from ..runtime.patching import layers_in
from ..runtime.tensors import has_distributed_weights


def fix_for_plain_text(model: nn.Layer) -> None:
    """Have the model take `[batch, length]`, and give logits with a last axis of classes or of one score."""
    class_name = type(model).__name__
    if class_name.endswith("ForMultipleChoice"):
        # Each text is then the only choice of its question.
        model.num_choices = 1
        model.register_forward_pre_hook(_as_choices, with_kwargs=True)
    elif class_name.endswith("Discriminator"):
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

    def _find(
        self, model: nn.Layer, args: tuple[paddle.Tensor, ...], kwargs: dict[str, paddle.Tensor]
    ) -> None:
        """Find the position of each text's last real token, before the forward pass."""
        config = model.config
        self._pad_id = config.pad_token_id
        if config.pad_token_id is None:
            # Qwen2 does not run without this id.
            config.pad_token_id = -1
        # PaddleNLP's GPT pads with its end token, whatever pad_token_id says.
        padding = config.eos_token_id if config.model_type == "gpt" else config.pad_token_id
        inputs = inputs_by_name(model, args, kwargs)
        is_real = _real_tokens(inputs.get("input_ids"), inputs.get("attention_mask"), padding or 0)
        if is_real is not None:
            self._last = (is_real * paddle.arange(is_real.shape[1])).argmax(-1)

    def _spread(self, _layer: nn.Layer, _inputs: object, scores: paddle.Tensor) -> paddle.Tensor:
        if self._last is None or scores.ndim != 3:
            return scores
        batch, length, _ = scores.shape
        last_scores = scores.gather_nd(paddle.stack([paddle.arange(batch), self._last], -1))
        return last_scores.unsqueeze(1).tile([1, length, 1])

    def _restore(self, model: nn.Layer, *_: object) -> None:
        model.config.pad_token_id = self._pad_id
        self._last = None


def _real_tokens(ids: paddle.Tensor | None, mask: paddle.Tensor | None, pad_id: int) -> paddle.Tensor | None:
    """Return 1 for each token that neither its id nor a 2-D mask marks as padding, or None without both."""
    is_real = None if ids is None else (ids != pad_id).astype("int64")
    if mask is None or mask.ndim != 2:
        return is_real
    if is_real is None:
        return mask.astype("int64")
    # With a cache, the mask also covers earlier tokens.
    return is_real * mask[:, -is_real.shape[1] :].astype("int64")


def _as_choices(
    _: nn.Layer, args: tuple[paddle.Tensor, ...], kwargs: dict[str, paddle.Tensor]
) -> tuple[tuple[paddle.Tensor, ...], dict[str, paddle.Tensor]]:
    """Give each input an axis of one choice."""
    return args, {name: value.unsqueeze(1) for name, value in kwargs.items()}


def _as_scores(_: nn.Layer, args: object, kwargs: dict[str, paddle.Tensor], output: object) -> object:
    """Give ELECTRA's logits an axis of one score. Without it, they pass for a choice among the tokens."""
    if isinstance(output, paddle.Tensor):
        return output.reshape([*kwargs["input_ids"].shape, 1])
    return output


def resize_heads_too(model: PretrainedModel) -> None:
    """Make this model's `resize_token_embeddings` resize its head as well."""
    # Assigning the attribute would make PaddleNLP warn of an outdated patch.
    vars(model)["resize_token_embeddings"] = partial(_resize, model)


def mend_resized(model: nn.Layer) -> None:
    """Resize the head of a model whose embedding PaddleNLP has resized."""
    # A user's own class may need more than a config to be built.
    is_paddles = isinstance(model, PretrainedModel) and type(model).__module__.startswith("paddlenlp.")
    # Resizing leaves this attribute.
    if is_paddles and "vocab_size" in vars(model) and not _is_split(model):
        head = set(model.parameters()) - set(model.base_model.parameters())
        if any(model.config.vocab_size not in weight.shape for weight in head):
            _fit_to_vocabulary(model)


def _resize(model: PretrainedModel, new_num_tokens: int | None = None) -> nn.Embedding:
    """Stand in for `resize_token_embeddings`."""
    if _is_split(model):
        return type(model).resize_token_embeddings(model, new_num_tokens)
    # DistilBERT has no get_input_embeddings.
    embedding = next(
        layer for layer in layers_in(model, nn.Embedding) if layer.weight.shape[0] == model.config.vocab_size
    )
    if new_num_tokens and new_num_tokens != model.config.vocab_size:
        model.config.vocab_size = new_num_tokens
        model.base_model.config.vocab_size = new_num_tokens
        _fit_to_vocabulary(model)
        embedding._num_embeddings = new_num_tokens
    return embedding


def _is_split(model: PretrainedModel) -> bool:
    """Return whether the model's weights are spread over several ranks."""
    return (
        has_distributed_weights(model)
        or model.config.tensor_parallel_degree > 1
        or type(model).__name__.endswith("Pipe")
    )


def _fit_to_vocabulary(model: PretrainedModel) -> None:
    """Give each weight the shape and the ties that it has in a new model of the same config."""
    with paddle.utils.unique_name.guard():
        wanted = build_without_weights(type(model), model.config).state_dict()
    state = model.state_dict()
    tied_names = defaultdict(list)
    for name, weight in wanted.items():
        if name in state and state[name].ndim == weight.ndim and model.config.vocab_size in weight.shape:
            tied_names[weight].append(name)
    for names in tied_names.values():
        shape = wanted[names[0]].shape
        # PaddleNLP may have resized one of them already.
        fitting = [name for name in names if state[name].shape == shape]
        if fitting == names:
            continue
        weight = state[(fitting or names)[0]]
        # In place, so that whatever refers to the weight still does.
        share_memory(weight, _resized(weight.detach(), shape))
        for name in names:
            layer, _, attribute = name.rpartition(".")
            setattr(model.get_sublayer(layer), attribute, weight)


def _resized(values: paddle.Tensor, shape: list[int]) -> paddle.Tensor:
    """Return a copy of `values` that is cut or extended to `shape`.

    A new token gets the mean of the others, so that it changes no prediction much until it is trained.
    """
    for axis, size in enumerate(shape):
        missing = size - values.shape[axis]
        if missing > 0:
            mean = values.astype("float32").mean(axis, keepdim=True).astype(values.dtype)
            values = paddle.concat([values, *[mean] * missing], axis)
        values = paddle.slice(values, [axis], [0], [size])
    return values.contiguous().clone()
