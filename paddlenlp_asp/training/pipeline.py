"""Distillation under pipeline parallel, where no rank can run the whole teacher.

Each stage runs its layers on the teacher's weights too, and sends those hidden states on with the student's.
A batch of the teacher's own text travels in the same messages. The last stage blends the losses.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel import PipelineParallel

from ..runtime.outputs import first_output
from ..runtime.patching import replaced, wrapped
from ..tasks.base import Tokens
from ..tasks.batches import Batch
from .distillation import Teacher

_TEACHER = "the teacher on the user's batch"
_OWN_STUDENT = "the student on the teacher's text"
_OWN_TEACHER = "the teacher on its own text"
_NO_TOKENS = Tokens(None, None)


@contextmanager
def teaching_in_pipeline(teacher: Teacher, pipeline: PipelineParallel, own: list[Batch]) -> Iterator[None]:
    """Distil in the training step that runs inside. `own` is empty, or has a batch for each micro-batch."""
    model = pipeline._layers
    passes = []
    if teacher.teaches_on_data:
        passes += [_TEACHER]
    if own:
        passes += [_OWN_STUDENT, _OWN_TEACHER]
    states: dict[str, Any] = {}

    def forward(run: Callable[..., object], inputs: Any, chunk_id: int | None = None) -> object:
        if pipeline.is_pipeline_first_stage():
            states[_TEACHER] = inputs
            if own:
                states[_OWN_STUDENT] = states[_OWN_TEACHER] = paddle.to_tensor(own.pop(0)["input_ids"])
        else:
            states.update(zip(passes, inputs[-len(passes) :], strict=True))
            hidden, *masks = inputs[: -len(passes)]
            inputs = _message(hidden, *masks)
            states[_TEACHER] = _message(states.get(_TEACHER), *masks)
        outputs = run(inputs, chunk_id)
        for name in passes:
            with nullcontext() if name == _OWN_STUDENT else teacher.running():
                states[name] = run(states[name], chunk_id)
        if pipeline.is_pipeline_last_stage():
            return outputs
        if not isinstance(outputs, tuple):
            outputs = (outputs,)
        return (*outputs, *(first_output(states.pop(name)) for name in passes))

    def loss(output: object, labels: Any) -> paddle.Tensor:
        distances = []
        if _TEACHER in passes:
            distances.append(teacher.distance(output, states.pop(_TEACHER), _NO_TOKENS, labels))
        if _OWN_STUDENT in passes:
            distances.append(teacher.distance(states.pop(_OWN_STUDENT), states.pop(_OWN_TEACHER), _NO_TOKENS))
        return teacher.mix(distances, task_loss(output, labels))

    task_loss, *others = model._loss_fn
    # The stages tell each other the shapes of their messages only once, and these differ from the usual ones.
    pipeline._p2p_helper.clear_meta_cache()
    with wrapped(model, "forward", forward), replaced(model, "_loss_fn", [loss, *others]):
        yield
    pipeline._p2p_helper.clear_meta_cache()


def _message(*tensors: object) -> object:
    """Return several tensors as a tuple, and one by itself, as a pipeline's layers take them."""
    return tensors if len(tensors) > 1 else tensors[0]
