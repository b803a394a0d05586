"""How far a student's predictions are from its teacher's."""

from collections.abc import Callable

import paddle
from paddle.autograd import PyLayerContext
from paddle.nn.functional import softmax

from ..parallel.split import ModelSplit
from ..runtime.tensors import row_chunks
from .labels import MULTI_LABEL, REGRESSION

Head = Callable[[paddle.Tensor], paddle.Tensor]


def divergence(
    logits: paddle.Tensor,
    wanted: paddle.Tensor,
    counted: paddle.Tensor | None,
    problem_type: str | None = None,
    split: ModelSplit = ModelSplit(),  # noqa: B008
    head: Head | None = None,
) -> paddle.Tensor:
    """Return the mean KL divergence from `wanted` at the `counted` positions, or the squared error.

    `split` has the tensor-parallel group over which the last axis is cut, if it is. With a `head`, `wanted`
    has hidden states, and that makes the logits of a few of them at a time.
    """
    if problem_type == MULTI_LABEL:
        # Each label is a choice of two.
        logits = paddle.stack([logits, paddle.zeros_like(logits)], -1)
        wanted = paddle.stack([wanted, paddle.zeros_like(wanted)], -1)
    if logits.shape[-1] == 1 or problem_type == REGRESSION:
        terms = (logits.astype("float32") - wanted.astype("float32")).square().mean(-1)
    else:
        terms = _KLDivergence.apply(logits, wanted.detach(), split, head)
    if counted is None:
        return terms.mean()
    return weighted_mean(terms, counted.astype("float32"))


def weighted_mean(values: paddle.Tensor, weights: paddle.Tensor) -> paddle.Tensor:
    """Return the mean of the `values` whose weight is 1.0, or 0 if all weights are 0.0."""
    return (values * weights).sum() / weights.sum().clip(min=1)


def relative_error(values: paddle.Tensor, targets: paddle.Tensor) -> paddle.Tensor:
    """Return each vector's squared error, as a fraction of its target's squared length."""
    targets = targets.astype("float32")
    return (values.astype("float32") - targets).square().sum(-1) / (targets.square().sum(-1) + 1e-12)


class _KLDivergence(paddle.autograd.PyLayer):
    """The divergence at each position. Autograd would keep every temporary, and this keeps the gradient."""

    @staticmethod
    def forward(
        context: PyLayerContext,
        logits: paddle.Tensor,
        wanted: paddle.Tensor,
        split: ModelSplit,
        head: Head | None,
    ) -> paddle.Tensor:
        context.gradients = []
        students = _as_rows(logits)
        teachers = _as_rows(wanted)
        terms = []
        with paddle.amp.auto_cast(False):
            for rows in row_chunks(*students.shape):
                student = _full(students[rows], split)
                teacher = _full(head(teachers[rows]) if head else teachers[rows], split)
                own_chances, own_shift = _softmax(student)
                chances, shift = _softmax(teacher)
                terms.append(paddle.dot(chances, (teacher - student).add_(own_shift - shift)))
                if not logits.stop_gradient:
                    excess = split.local_shard(own_chances.subtract_(chances), -1)
                    context.gradients.append(excess.astype(logits.dtype))
            return paddle.concat(terms).reshape(logits.shape[:-1])

    @staticmethod
    def backward(context: PyLayerContext, upstream: paddle.Tensor) -> tuple[paddle.Tensor, None]:
        with paddle.no_grad(), paddle.amp.auto_cast(False):
            gradient = paddle.concat(context.gradients)
            context.gradients.clear()
            gradient.multiply_(upstream.reshape([-1, 1]).astype(gradient.dtype))
            return gradient.reshape([*upstream.shape, -1]), None


def _softmax(rows: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Return the probabilities, and a column with each row's log-sum-exp.

    That is any logit minus the logarithm of its probability, and the largest is the most precise.
    Paddle's own logsumexp and log_softmax are many times as slow on a CPU.
    """
    chances = softmax(rows)
    return chances, rows.max(-1, keepdim=True) - chances.max(-1, keepdim=True).log()


def _as_rows(logits: paddle.Tensor) -> paddle.Tensor:
    return logits.detach().reshape([-1, logits.shape[-1]])


def _full(rows: paddle.Tensor, split: ModelSplit) -> paddle.Tensor:
    """Return the rows over the full vocabulary, in fp32."""
    return split.gathered(rows, -1).astype("float32")
