"""Fixes the heads that read the wrong token, or whose inputs or outputs have an unusual shape."""

from typing import Any

import paddle
from paddle import nn

from .outputs import inputs_by_name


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
