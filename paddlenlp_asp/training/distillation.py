"""Training the sparse model towards the dense model's predictions as well as the labels."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import paddle
import safetensors
from paddle import nn
from paddlenlp.peft import LoRAModel
from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils.log import logger
from safetensors.numpy import save_file

from ..errors import ASPError, first_few, naming_write_errors
from ..masks.arrays import to_host
from ..metadata import config_metadata, config_of
from ..models.config import check_original, load_config
from ..models.pretrained import load_pretrained
from ..pruning.sparse_model import SparseModel
from ..runtime.layers import blocks_of, evaluating_with, hooked
from ..runtime.outputs import IGNORED_LABEL, inputs_by_name, main_output, predictions
from ..runtime.ranks import sum_over_ranks
from ..storage.discovery import TEACHER
from ..storage.staging import Staging, is_first_on_its_disk
from ..tasks.base import Task, Tokens

_FORMAT_VERSION = "1"
_NAME_IT = "Name the dense model with asp_teacher."


class Teacher:
    """A frozen copy of the dense weights, on which the student's own layers run."""

    def __init__(self, sparse: SparseModel, values: dict[str, paddle.Tensor], named: bool) -> None:
        self._model, self._split = sparse.model, sparse.split
        self._share = sparse.settings.distill_weight
        self._values = values
        self._by_id = {id(weight): values[name] for name, weight in _parameters(self._model).items()}
        self._named = named
        self._last_file: Path | None = None
        self._sums: dict[str, Any] = defaultdict(float)
        self._batches = 0
        self.teaches_blocks = False
        """Whether the distance is that of the blocks' outputs, and not of the model's."""

    @classmethod
    def copy_of(cls, sparse: SparseModel) -> "Teacher":
        layout, weights = sparse.layout(), _parameters(sparse.model)
        values = {name: layout.full(weight).detach().clone() for name, weight in weights.items()}
        return cls(sparse, values, named=False)

    @classmethod
    def named(cls, sparse: SparseModel, name: str, tokenizer: Any) -> "Teacher":
        student = base_of(sparse.model)
        if not isinstance(student, PretrainedModel):
            raise ASPError(f"asp_teacher needs a PaddleNLP model to train, not {type(student).__name__}.")
        check_original(name, student.config, type(student).__name__, tokenizer)
        if config_metadata(vars(load_config(name))):
            logger.warning(f"The teacher {name} is itself pruned. Its dense original would teach more.")
        return cls(sparse, weights_saved_as(student, name), named=True)

    @classmethod
    def saved_in(cls, sparse: SparseModel, checkpoint: str) -> "Teacher":
        path = Path(checkpoint, _file_name(sparse.split.tensor))
        if not path.is_file():
            raise ASPError(
                f"{checkpoint} has no {path.name}: it was saved without asp_distill, or under another tensor "
                f"parallel degree. {_NAME_IT}"
            )
        own = _parameters(sparse.model)
        try:
            with safetensors.safe_open(path, "np") as file:
                if (version := (file.metadata() or {}).get("asp_format_version")) != _FORMAT_VERSION:
                    raise ASPError(f"{path} has format {version}, and this release reads {_FORMAT_VERSION}.")
                if missing := own.keys() - set(file.keys()):
                    raise ASPError(f"{path} lacks {first_few(sorted(missing))}. {_NAME_IT}")
                values = {key: paddle.to_tensor(file.get_tensor(key)).astype(own[key].dtype) for key in own}
        except safetensors.SafetensorError as error:
            raise ASPError(f"Cannot read {path}: {error}. {_NAME_IT}") from None
        return cls(sparse, values, named=False)

    def save(self, staging: Staging) -> None:
        """Write the weights into a checkpoint, unless they can be loaded by name."""
        # Each tensor-parallel rank has a file of its own.
        degree = self._split.tensor.nranks if self._split.tensor else 1
        if self._named or not is_first_on_its_disk(staging.folder, step=degree):
            return
        path = staging.folder / _file_name(self._split.tensor)
        try:
            # It never changes, so all checkpoints can share one copy on disk.
            os.link(self._last_file or "", path)
        except OSError:
            arrays = {name: to_host(value) for name, value in self._values.items()}
            with naming_write_errors(path):
                save_file(arrays, path, {"asp_format_version": _FORMAT_VERSION})
        self._last_file = staging.final / path.name

    def blend(self, task: Task, compute_loss: Callable[[], Any], labels: Any) -> Any:
        """Run the student by `compute_loss`, and mix its loss with its distance from the teacher."""
        calls: list[tuple[Any, Any, Any, list[paddle.Tensor]]] = []

        def note(_: nn.Layer, args: Any, kwargs: Any, output: Any) -> None:
            calls.append((args, kwargs, output, states.copy()))
            states.clear()

        with self._hidden_states(task) as states, hooked([self._model], note):
            result = compute_loss()
        if not calls:
            raise ASPError("Distillation needs compute_loss to call the model.")
        parts: dict[str, Any] = {
            "asp_teacher_loss": sum(self._distance(task, labels, *call) for call in calls) / len(calls)
        }
        loss = self._share * parts["asp_teacher_loss"]
        if self._share < 1 or _has_loss(result):
            parts["asp_task_loss"] = task_loss(result).astype("float32")
        if self._share < 1:
            loss += (1 - self._share) * parts["asp_task_loss"]
        if self._model.training:
            self._batches += 1
            for name, part in parts.items():
                self._sums[name] += part.detach().mean()
        return (loss, *result[1:]) if isinstance(result, tuple) else loss

    def metrics(self) -> dict[str, float]:
        """Return the mean of each part of the loss since the last call. It is collective."""
        batches, *sums = sum_over_ranks(self._batches, *map(float, self._sums.values()))
        means = {name: round(total / batches, 8) for name, total in zip(self._sums, sums, strict=True)}
        self._sums.clear()
        self._batches = 0
        return means

    def value_of(self, weight: paddle.Tensor) -> paddle.Tensor:
        """Return the teacher's value of one of the student's weights."""
        return self._by_id[id(weight)]

    def _hidden_states(self, task: Task) -> AbstractContextManager[list[paddle.Tensor]]:
        """Collect each output of the blocks or of the model's backbone, if the student learns from those."""
        if self.teaches_blocks:
            return _outputs_of(blocks_of(self._model))
        base = base_of(self._model)
        backbone = getattr(base, "base_model", base) if task.has_small_output else base
        return _outputs_of([] if backbone is base else [backbone])

    def _distance(
        self, task: Task, labels: Any, args: Any, kwargs: Any, output: Any, states: list[paddle.Tensor]
    ) -> paddle.Tensor:
        logits, base = logits_in(output), base_of(self._model)
        with paddle.no_grad(), evaluating_with(self._model, self.value_of), self._hidden_states(task) as own:
            wanted = logits_in(self._model(*args, **kwargs))
        inputs, config = inputs_by_name(base, args, kwargs), config_of(base)
        tokens = counted = Tokens.in_inputs(inputs, config)
        if isinstance(labels, paddle.Tensor) and labels.ndim > 1 and labels.shape == logits[0].shape[:-1]:
            counted = Tokens(tokens.ids, labels != getattr(config, "ignore_index", IGNORED_LABEL))
        with paddle.amp.auto_cast(False):
            if self.teaches_blocks:
                return sum(map(tokens.state_error, states, own)) / len(states)
            distance = task.distance(logits, wanted, counted, self._split.of_logits(self._model, logits[0]))
            return sum(map(tokens.state_error, states, own), distance)


@contextmanager
def _outputs_of(layers: list[nn.Layer]) -> Iterator[list[paddle.Tensor]]:
    outputs = list[Any]()
    with hooked(layers, lambda *call: outputs.append(main_output(call[-1]))):
        yield outputs


def weights_saved_as(model: PretrainedModel, name: str) -> dict[str, paddle.Tensor]:
    """Load another model of the same kind, and return its weights under the names and types of `model`'s."""
    loaded = _parameters(load_pretrained(name, type(model), config=model.config)[0])
    return {
        # It lacks only adapters.
        key: (loaded[key].detach() if key in loaded else paddle.zeros(weight.shape)).astype(weight.dtype)
        for key, weight in _parameters(model).items()
    }


def task_loss(result: Any) -> paddle.Tensor:
    """Return the loss that `compute_loss` gave. Without labels, it gives the logits in its place."""
    if not _has_loss(result):
        raise ASPError(
            "The model returned no loss, as when the data has no labels. To train without labels, set "
            "asp_distill_weight to 1 and asp_start_step to 0."
        )
    return result[0] if isinstance(result, tuple) else result


def _has_loss(result: Any) -> bool:
    loss = result[0] if isinstance(result, tuple) else result
    return isinstance(loss, paddle.Tensor) and loss.ndim <= 1


def logits_in(output: Any) -> list[paddle.Tensor]:
    if found := [logits for logits in predictions(output) if logits.ndim > 1]:
        return found
    raise ASPError("Distillation needs a model that returns its logits, and this one returns none.")


def _parameters(model: nn.Layer) -> dict[str, paddle.Tensor]:
    return dict(base_of(model).named_parameters())


def base_of(model: nn.Layer) -> nn.Layer:
    return model.model if isinstance(model, LoRAModel) else model


def _file_name(tensor_group: Any) -> str:
    shard = "" if tensor_group is None else f".{tensor_group.rank + 1}-of-{tensor_group.nranks}"
    return f"{TEACHER}{shard}.safetensors"
