"""Makes the heads with inputs or outputs of an unusual shape work on plain rows of text."""

from typing import Any

import paddle
from paddle import nn


def fix_for_plain_text(model: nn.Layer) -> None:
    """Have the model take `[batch, length]`, and give logits with a last axis of classes or of one score."""
    kind = type(model).__name__
    if kind.endswith("ForMultipleChoice"):
        # Each text is then the only choice of its question.
        model.num_choices = 1
        model.register_forward_pre_hook(_as_choices, with_kwargs=True)
    elif kind.endswith("Discriminator"):
        model.register_forward_post_hook(_as_scores, with_kwargs=True)


def _as_choices(_: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args, {name: value.unsqueeze(1) for name, value in kwargs.items()}


def _as_scores(_: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any], logits: Any) -> Any:
    """ELECTRA squeezes its logits, so that they would pass for a choice among the tokens."""
    return logits.reshape([*kwargs["input_ids"].shape, 1]) if isinstance(logits, paddle.Tensor) else logits
