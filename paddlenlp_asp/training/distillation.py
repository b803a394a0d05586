"""Training the sparse model towards the dense model's predictions as well as the labels."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import paddle
from paddle import nn
from paddle.distributed.communication.group import Group
from paddlenlp.peft import LoRAModel
from paddlenlp.transformers import PretrainedModel
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase
from paddlenlp.utils.log import logger

from ..errors import ASPError, first_few
from ..masks.arrays import to_host, widen
from ..metadata import config_metadata, config_of
from ..models.config import check_original, load_config
from ..models.pretrained import load_pretrained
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
from ..runtime.ranks import sum_over_ranks
from ..runtime.tensors import as_inputs, as_tensor
from ..storage.discovery import TEACHER
from ..storage.staging import Staging, is_first_on_its_disk
from ..storage.weights import open_own_tensors, save_own_tensors
from ..tasks.base import Task, Tokens
from ..tasks.batches import Batch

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
    """A frozen copy of the dense weights, on which the student's own layers run."""

    def __init__(self, sparse: SparseModel, values: dict[str, paddle.Tensor]) -> None:
        self._model = sparse.model
        self._split = sparse.split
        self._share = sparse.settings.distill_weight
        self._teaches_on_data = sparse.settings.distill_on != "own_text"
        self._values = values
        self._by_weight = {weight: values[name] for name, weight in _parameters(self._model).items()}
        self._last_file: Path | str = ""
        self._loss_sums: dict[str, paddle.Tensor] = defaultdict(float)
        self._batches = 0
        self.teaches_blocks = False
        """Whether each block learns its own output, and no gradient passes from one block to another."""

    @classmethod
    def copy_of(cls, sparse: SparseModel) -> Teacher:
        """Copy the model's weights as they are now. It is collective."""
        layout = sparse.layout()
        weights = _parameters(sparse.model)
        return cls(sparse, {name: layout.full(weight).detach().clone() for name, weight in weights.items()})

    @classmethod
    def named(cls, sparse: SparseModel, name: str, tokenizer: PretrainedTokenizerBase | None) -> Teacher:
        """Load the model `name`, which must be of the student's kind, sizes and tokenizer."""
        student = base_of(sparse.model)
        if not isinstance(student, PretrainedModel):
            raise ASPError(f"asp_teacher needs a PaddleNLP model to train, not {type(student).__name__}.")
        check_original(name, student.config, type(student).__name__, tokenizer)
        if config_metadata(vars(load_config(name))):
            logger.warning(f"The teacher {name} is itself pruned. Its dense original would teach more.")
        return cls(sparse, weights_saved_as(student, name))

    @classmethod
    def saved_in(cls, sparse: SparseModel, checkpoint: str) -> Teacher:
        """Load the weights that `save` has put in a checkpoint."""
        path = Path(checkpoint, _file_name(sparse.split.tensor))
        if not path.is_file():
            raise ASPError(
                f"{checkpoint} has no {path.name}: it was saved without asp_distill, or under another tensor "
                "parallel degree. Name the dense model with asp_teacher."
            )
        own = _parameters(sparse.model)
        saved = open_own_tensors(path)
        missing = own.keys() - saved
        if missing:
            raise ASPError(
                f"{path} lacks {first_few(sorted(missing))}. Name the dense model with asp_teacher."
            )
        return cls(sparse, {name: as_tensor(widen(saved[name]())).astype(own[name].dtype) for name in own})

    def save(self, staging: Staging) -> None:
        """Write the weights into a checkpoint. Each tensor-parallel rank has a file of its own."""
        group = self._split.tensor
        degree = group.nranks if group else 1
        if not is_first_on_its_disk(staging.folder, step=degree):
            return
        path = staging.folder / _file_name(group)
        try:
            # The teacher never changes, so all checkpoints can share one copy on disk.
            os.link(self._last_file, path)
        except OSError:
            # This is the first save, the last file has been deleted, or the disk takes no links.
            save_own_tensors({name: to_host(value) for name, value in self._values.items()}, path)
        self._last_file = staging.final / path.name

    def blend(
        self,
        task: Task,
        compute_loss: Callable[[], Loss],
        labels: paddle.Tensor | None,
        own: Batch | None = None,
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

        with self._hidden_states(task) as states, hooked([self._model], record_call):
            result = compute_loss()
        if not calls:
            raise ASPError("Distillation needs compute_loss to call the model.")

        if own:
            if not self._teaches_on_data:
                calls.clear()
            inputs = as_inputs(own)
            calls.append(_StudentCall((), inputs, self._model(**inputs), [], None))
        share = self._share
        distance = sum(self._distance(task, call) for call in calls) / len(calls)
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
        return (loss, *result[1:]) if isinstance(result, tuple) else loss

    def metrics(self) -> dict[str, float]:
        """Return the mean of each part of the loss since the last call. It is collective."""
        batches, *sums = sum_over_ranks(self._batches, *map(float, self._loss_sums.values()))
        means = {name: round(total / batches, 8) for name, total in zip(self._loss_sums, sums, strict=True)}
        self._loss_sums.clear()
        self._batches = 0
        return means

    def value_of(self, weight: paddle.Tensor) -> paddle.Tensor:
        """Return the teacher's value of one of the student's weights."""
        return self._by_weight[weight]

    @contextmanager
    def _hidden_states(self, task: Task) -> Iterator[list[paddle.Tensor]]:
        """Collect each output of the blocks or of the model's backbone, if the student learns from those."""
        base = base_of(self._model)
        backbone = getattr(base, "base_model", base)
        blocks = blocks_of(self._model) if self.teaches_blocks else []
        layers = blocks
        if not blocks and task.has_small_output and backbone is not base:
            layers = [backbone]
        states = []

        def record_output(layer: nn.Layer, args: object, kwargs: object, output: object) -> None:
            states.append(main_output(output))

        with hooked(layers, record_output), hooked(blocks, _detach_input, before=True):
            yield states

    def _distance(self, task: Task, call: _StudentCall) -> paddle.Tensor:
        """Run the teacher on the inputs of `call`, and return how far the student is from it."""
        model = self._model
        logits = _logits_in(call.output)
        with paddle.no_grad(), evaluating_with(model, self.value_of), self._hidden_states(task) as states:
            teacher_logits = _logits_in(model(*call.args, **call.kwargs))

        base = base_of(model)
        config = config_of(base)
        tokens = Tokens.in_inputs(inputs_by_name(base, call.args, call.kwargs), config)
        scored = tokens
        labels = call.labels
        if isinstance(labels, paddle.Tensor) and labels.ndim > 1 and labels.shape == logits[0].shape[:-1]:
            scored = Tokens(tokens.ids, labels != getattr(config, "ignore_index", IGNORED_LABEL))
        with paddle.amp.auto_cast(False):
            state_errors = map(tokens.state_error, call.states, states)
            if self.teaches_blocks:
                return sum(state_errors) / len(call.states)
            distance = task.distance(logits, teacher_logits, scored, self._split.of_logits(model, logits[0]))
            return sum(state_errors, distance)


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


def weights_saved_as(model: PretrainedModel, name: str) -> dict[str, paddle.Tensor]:
    """Load another model of the same kind, and return its weights under the names and types of `model`'s."""
    loaded = _parameters(load_pretrained(name, type(model), config=model.config)[0])
    weights = {}
    for key, weight in _parameters(model).items():
        if key in loaded:
            weights[key] = loaded[key].detach().astype(weight.dtype)
        else:
            # It lacks only adapters, whose layers then skip their work.
            weights[key] = paddle.zeros(weight.shape, weight.dtype)
            weights[key].asp_is_absent = True
    return weights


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
    """Raise if a model's `output` has no logits. It is a forward hook."""
    _logits_in(output)


def _logits_in(output: object) -> list[paddle.Tensor]:
    found = [logits for logits in predictions(output) if logits.ndim > 1]
    if not found:
        raise ASPError("Distillation needs a model that returns its logits, and this one returns none.")
    return found


def base_of(model: nn.Layer) -> nn.Layer:
    """Return the model inside a `LoRAModel`, and any other model as it is."""
    return model.model if isinstance(model, LoRAModel) else model


def _parameters(model: nn.Layer) -> dict[str, paddle.Tensor]:
    return dict(base_of(model).named_parameters())


def _file_name(tensor_group: Group | None) -> str:
    if tensor_group is None:
        return f"{TEACHER}.safetensors"
    return f"{TEACHER}.{tensor_group.rank + 1}-of-{tensor_group.nranks}.safetensors"
