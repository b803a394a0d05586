"""Training the sparse model towards the dense model's predictions as well as the labels."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean
from typing import Any, NamedTuple, TypeAlias

import paddle
from paddle import nn
from paddlenlp.transformers import PretrainedModel

from ..errors import ASPError
from ..lora.masking import base_of
from ..masks.arrays import to_host
from ..metadata import config_of
from ..models.config import is_stock
from ..models.families import family_of
from ..parallel.mesh import as_distributed, is_on_this_rank, mean_of_replicas, own_rows
from ..parallel.split import ModelSplit
from ..patches.semi_auto import loss_on_all_ranks
from ..pruning.sparse_model import SparseModel
from ..runtime.layers import blocks_of, evaluating_with, hooked
from ..runtime.outputs import (
    IGNORED_LABEL,
    first_input,
    first_output,
    inputs_by_name,
    main_output,
    predictions,
)
from ..runtime.patching import layers_in, replaced
from ..runtime.ranks import all_gather_objects
from ..runtime.tensors import host_copy, on_current_device, size_of, whole
from ..tasks.base import Task, Tokens
from ..tasks.divergence import divergence
from .teacher_weights import TeacherWeights

Loss: TypeAlias = paddle.Tensor | tuple[paddle.Tensor | None, object] | None
"""What `compute_loss` returns: the loss, or the loss and the outputs. Without labels there may be no loss."""


class _StudentCall(NamedTuple):
    """One forward pass of the student, which the teacher repeats."""

    args: tuple[object, ...]
    kwargs: dict[str, Any]
    output: object
    states: list[paddle.Tensor]
    labels: paddle.Tensor | None


class Teacher:
    """The student's own layers on dense `weights`, and the loss that moves the student towards them.

    A language model's teacher stops before its head. The loss then makes its logits a slice at a time.
    """

    def __init__(self, sparse: SparseModel, task: Task, weights: TeacherWeights) -> None:
        self.weights = weights
        self.teaches_on_data = sparse.settings.distill_on != "own_text"
        self.teaches_blocks = False
        """Whether each block learns its own output, and no gradient passes from one block to another."""
        self.room_to_remember = 0
        """How many more values of its last hidden states a language model may keep, for repeated batches."""
        self._model = sparse.model
        self._config = config_of(sparse.model)
        self._head = lm_head_of(sparse.model)
        self._encoders = encoders_in(sparse.model)
        self._split = sparse.split
        self._task = task
        self._share = sparse.settings.distill_weight
        self._remembered: dict[object, paddle.Tensor] = {}
        self._loss_sums: dict[str, paddle.Tensor] = defaultdict(float)
        self._batches = 0

    def blend(
        self,
        compute_loss: Callable[[], Loss],
        labels: paddle.Tensor | None,
        own: dict[str, paddle.Tensor] | None = None,
    ) -> Loss:
        """Run the student by `compute_loss`, and mix its loss with its distance from the teacher.

        `own` is a batch of the teacher's own text, on which the distance is measured too, or alone.
        """
        calls = []

        def record_call(
            _: nn.Layer, args: tuple[object, ...], kwargs: dict[str, Any], output: object
        ) -> None:
            calls.append(_StudentCall(args, kwargs, output, states.copy(), labels))
            states.clear()

        with self._hidden_states() as states, hooked([self._model], record_call):
            result = compute_loss()
        if not calls:
            raise ASPError("Distillation needs compute_loss to call the model.")

        if own:
            if not self.teaches_on_data:
                calls.clear()
            calls.append(_StudentCall((), own, self._model(**own), [], None))
        loss = self.mix(list(map(self._distance_in, calls)), result)
        return (loss, *result[1:]) if isinstance(result, tuple) else loss

    def mix(self, distances: list[paddle.Tensor], result: Loss) -> paddle.Tensor:
        """Return the weighted sum of the mean distance and the student's own loss, and log the two."""
        share = self._share
        distance = sum(distances) / len(distances)
        parts: dict[str, paddle.Tensor] = {"asp_teacher_loss": distance}
        loss = share * distance
        if share < 1 or _has_loss(result):
            parts["asp_task_loss"] = task_loss(result).astype("float32")
        if share < 1:
            loss += (1 - share) * parts["asp_task_loss"]
        if self._model.training:
            self._batches += 1
            for name, part in parts.items():
                self._loss_sums[name] += part.detach().mean()
        return loss

    def metrics(self) -> dict[str, float]:
        """Return the mean of each part of the loss since the last call. It is collective."""
        own = {name: loss_on_all_ranks(total) / self._batches for name, total in self._loss_sums.items()}
        self._loss_sums.clear()
        self._batches = 0
        # Of a pipeline, only the last stage has any.
        reports = [report for report in all_gather_objects(own) if report] or [{}]
        return {name: round(fmean(report[name] for report in reports), 8) for name in reports[0]}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Make the model the teacher inside."""
        with paddle.no_grad(), evaluating_with(self._model, self._value_of), ExitStack() as stack:
            if self._head:
                stack.enter_context(replaced(self._head, "forward", lambda states, *_, **__: states))
            yield

    def distance(
        self, output: object, wanted: object, tokens: Tokens, labels: object = None
    ) -> paddle.Tensor:
        """Return how far the student's `output` is from the one that the teacher gave while `running`."""
        logits = _logits_in(output)
        first = logits[0]
        if not is_on_this_rank(first):
            # A distributed operation does nothing here, but lets the gradient come back from the last mesh.
            return first.astype("float32").mean()
        if isinstance(labels, paddle.Tensor) and labels.ndim > 1 and labels.shape == first.shape[:-1]:
            tokens = Tokens(tokens.ids, labels != getattr(self._config, "ignore_index", IGNORED_LABEL))
        tokens = Tokens(own_rows(tokens.ids), own_rows(tokens.real))
        logits = list(map(own_rows, logits))
        targets = list(map(own_rows, _logits_in(wanted)))
        split = self._split.of_logits(self._model, logits[0])
        with paddle.amp.auto_cast(False):
            if self._head:
                distance = self._distance_by_slices(logits[0], targets[0], tokens, split)
            else:
                distance = self._task.distance(logits, targets, tokens, split)
            return mean_of_replicas(distance, first)

    def _distance_by_slices(
        self, logits: paddle.Tensor, states: paddle.Tensor, tokens: Tokens, split: ModelSplit
    ) -> paddle.Tensor:
        """Return the divergence of `logits` from those that the teacher's head gives for its `states`."""
        head: nn.Layer = self._head
        if getattr(self._config, "sequence_parallel", False):
            states = self._split.gathered(states, 0)
        values = {weight: whole(self._value_of(weight)).astype(logits.dtype) for weight in head.parameters()}
        counted = tokens.real if tokens.match(logits.shape[:-1]) else None
        with (
            evaluating_with(head, values.__getitem__),
            replaced(head.config, "sequence_parallel", False),
        ):
            return divergence(logits, states.astype(logits.dtype), counted, split=split, head=head.forward)

    def _value_of(self, weight: paddle.Tensor) -> paddle.Tensor:
        if not is_on_this_rank(weight):
            return weight
        return as_distributed(self.weights.value_of(weight), weight)

    @contextmanager
    def _hidden_states(self) -> Iterator[list[paddle.Tensor]]:
        """Collect each output of the blocks or of the model's backbone, if the student learns from those."""
        blocks = blocks_of(self._model) if self.teaches_blocks else []
        layers = blocks
        if not blocks and self._task.has_small_output:
            layers = self._encoders
        states = []

        def record_output(layer: nn.Layer, args: object, kwargs: object, output: object) -> None:
            states.append(main_output(output))

        with hooked(layers, record_output), hooked(blocks, _detach_input, before=True):
            yield states

    def _distance_in(self, call: _StudentCall) -> paddle.Tensor:
        """Run the teacher on the inputs of `call`, and return how far the student is from it."""
        inputs = inputs_by_name(base_of(self._model), call.args, call.kwargs)
        tokens = Tokens.in_inputs(inputs, self._config)
        if self._head:
            return self.distance(call.output, self._last_states(inputs), tokens, call.labels)
        texts = []

        def record_text(layer: nn.Layer, args: tuple[object, ...], kwargs: dict[str, Any]) -> None:
            texts.append(Tokens.in_inputs(inputs_by_name(layer, args, kwargs), self._config))

        with (
            self.running(),
            self._hidden_states() as states,
            hooked(self._encoders, record_text, before=True),
        ):
            wanted = self._model(*call.args, **call.kwargs)
        with paddle.amp.auto_cast(False):
            if self.teaches_blocks:
                texts = [tokens] * len(states)
            error = sum(map(Tokens.state_error, texts, call.states, states)) / max(len(states), 1)
            # A model of pairs may return only its loss, or to `EmbeddingTrainer` its vectors.
            lacks_logits = call.kwargs.get("return_encode") or _has_loss(main_output(call.output))
            if states and (self.teaches_blocks or lacks_logits):
                return error
            return error + self.distance(call.output, wanted, tokens, call.labels)

    def _last_states(self, inputs: dict[str, Any]) -> paddle.Tensor:
        """Return the input of a language model's head."""
        key = None
        if self.room_to_remember:
            ids = inputs["input_ids"]
            key = len(ids), to_host(ids).tobytes()
        if key in self._remembered:
            return on_current_device(self._remembered[key])
        with self.running():
            states: paddle.Tensor = main_output(self._model(**inputs | {"labels": None}))
        if size_of(states) < self.room_to_remember:
            self.room_to_remember -= size_of(states)
            self._remembered[key] = host_copy(states)
        return states


def _detach_input(
    block: nn.Layer, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """Cut a block's hidden states off from the blocks before it. It is a forward pre-hook."""
    states = first_input(args, kwargs)
    detached = states.detach()
    if paddle.distributed.get_world_size() > 1:
        # Data parallel finds the used weights by a search from the model's output.
        detached = detached + 0 * states

    def cut(value: object) -> object:
        return detached if value is states else value

    return tuple(map(cut, args)), {name: cut(value) for name, value in kwargs.items()}


def task_loss(result: Loss) -> paddle.Tensor:
    """Return the loss in what `compute_loss` gave, or raise if there is none."""
    if not _has_loss(result):
        raise ASPError(
            "The model returned no loss, as when the data has no labels. To train without labels, set "
            "asp_distill_weight to 1 and asp_start_step to 0."
        )
    return first_output(result)


def _has_loss(result: Loss) -> bool:
    """Return False also for the logits, which `compute_loss` gives in the place of a loss without labels."""
    loss = first_output(result)
    return isinstance(loss, paddle.Tensor) and loss.ndim <= 1


def check_has_logits(layer: nn.Layer, args: object, kwargs: object, output: object) -> None:
    """Raise if a model's `output` has no logits, unless an encoder's states can teach. It is a hook."""
    if not encoders_in(layer):
        _logits_in(output)


def lm_head_of(model: nn.Layer) -> nn.Layer | None:
    """Return the layer whose output is known to be a causal model's logits, if this rank has it."""
    base = base_of(model)
    if (
        is_stock(base)
        and family_of(base.config)
        and not getattr(base.config, "use_fused_head_and_loss_fn", False)
    ):
        for layer in base.sublayers():
            # An encoder's head has layers inside.
            if "LMHead" in type(layer).__name__ and not layer.sublayers():
                return layer
    return None


def encoders_in(model: nn.Layer) -> list[nn.Layer]:
    """Return the backbones inside a model with a head or a Layer of the user's. A backbone has none."""
    base = base_of(model)
    backbones = {layer.base_model for layer in layers_in(base, PretrainedModel)}
    # The two halves of a BART count as models too.
    return list(backbones.difference([base], *map(nn.Layer.sublayers, backbones)))


def _logits_in(output: object) -> list[paddle.Tensor]:
    found = [logits for logits in predictions(output) if logits.ndim > 1]
    if not found:
        raise ASPError("Distillation needs a model that returns its logits, and this one returns none.")
    return found
