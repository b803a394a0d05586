"""The teacher under an `EmbeddingTrainer` that accumulates, which never calls `compute_loss`.

That Trainer first embeds all batches of a step, and keeps the gradient of their joint loss for each vector.
It then runs each batch again, and passes the kept gradients back. The teacher joins that second run.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import paddle
from paddle import nn
from paddlenlp.trainer import Trainer

from ...training.distillation import Teacher


def backward_with_teacher(
    trainer: Trainer, teacher: Teacher, backward: Callable[[object], paddle.Tensor], model: nn.Layer
) -> paddle.Tensor:
    """Run the Trainer's `backward` on the blend of its loss and the teacher's, and return that blend."""
    joint_loss = trainer.loss_fn(*map(paddle.concat, (trainer.accum_q_features, trainer.accum_p_features)))
    own_share = 1 - trainer.asp_run.sparse.settings.distill_weight
    gradient = paddle.ones([]) / trainer.accum_freq
    if trainer.do_grad_scaling:
        gradient = trainer.scaler.scale(gradient)
    losses = []

    def embed(**inputs: object) -> list[paddle.Tensor]:
        blended: Any = teacher.blend(lambda: (joint_loss, model(**inputs)), None)
        loss, vectors = blended
        losses.append(loss.detach())
        # The loss rides on the vectors with a gradient of its own, so that one backward pass serves both.
        loss.register_hook(lambda _: gradient)
        return [own_share * side + (0 * loss).astype(side.dtype) for side in vectors]

    embed.no_sync = getattr(model, "no_sync", nullcontext)  # type: ignore[attr-defined]
    backward(embed)
    return sum(losses) / len(losses)
