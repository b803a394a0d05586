"""Training the sparse model towards the dense model's predictions as well as the labels."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle
import safetensors
from paddle import nn
from paddlenlp.peft import LoRAModel
from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils.log import logger
from safetensors.numpy import save_file

from ..checkpoint.config import first_difference, load_config
from ..checkpoint.finding import TEACHER
from ..checkpoint.pretrained import load_pretrained
from ..errors import ASPError, first_few
from ..masks.arrays import to_host
from ..pruning.prune import settled_layout
from ..pruning.record import config_of, recorded_in_config
from ..pruning.selection import Selection
from ..upstream.layers import evaluating_with, hooked
from ..upstream.outputs import predictions
from .divergence import divergence

_TEACHERS_SHARE = 0.5
_FORMAT_VERSION = "1"
_NAME_IT = "Name the dense model with asp_teacher."


class Teacher:
    """A frozen copy of the dense weights, on which the student's own layers run."""

    def __init__(self, selection: Selection, values: dict[str, paddle.Tensor], named: bool) -> None:
        self._model, self._split = selection.model, selection.split
        self._values = values
        self._by_id = {id(weight): values[name] for name, weight in _parameters(self._model).items()}
        self._named = named
        self._last_file: Path | None = None

    @classmethod
    def copy_of(cls, selection: Selection) -> "Teacher":
        layout = settled_layout(selection)
        values = {
            name: layout.whole(weight).detach().clone()
            for name, weight in _parameters(selection.model).items()
        }
        return cls(selection, values, named=False)

    @classmethod
    def named(cls, selection: Selection, name: str) -> "Teacher":
        student = _base(selection.model)
        if not isinstance(student, PretrainedModel):
            raise ASPError(f"asp_teacher needs a PaddleNLP model to train, not {type(student).__name__}.")
        saved, kind = load_config(name), type(student).__name__
        saved_kind = (saved.architectures or [kind])[0].removesuffix("Pipe")
        # Loading would give it a new, random head.
        if saved_kind != kind:
            raise ASPError(f"The teacher {name} is a {saved_kind}, and must be a trained {kind}.")
        if difference := first_difference(json.loads(saved.to_json_string(use_diff=False)), student.config):
            raise ASPError(f"The teacher {name} has {difference}. It must be the student's dense twin.")
        if recorded_in_config(vars(saved)):
            logger.warning(f"The teacher {name} is itself pruned. Its dense original would teach more.")
        loaded = _parameters(load_pretrained(name, type(student), config=student.config)[0])
        # What it lacks are the student's adapters.
        values = {
            key: loaded[key].detach().astype(one.dtype)
            if key in loaded
            else paddle.zeros(one.shape, one.dtype)
            for key, one in _parameters(student).items()
        }
        return cls(selection, values, named=True)

    @classmethod
    def saved_in(cls, selection: Selection, checkpoint: str) -> "Teacher":
        path = Path(checkpoint, _file_name(selection.split.tensor))
        if not path.is_file():
            raise ASPError(
                f"{checkpoint} has no {path.name}: it was saved without asp_distill, or under another tensor "
                f"parallel degree. {_NAME_IT}"
            )
        own = _parameters(selection.model)
        try:
            with safetensors.safe_open(path, "np") as file:
                if (version := (file.metadata() or {}).get("asp_format_version")) != _FORMAT_VERSION:
                    raise ASPError(f"{path} has format {version}, and this release reads {_FORMAT_VERSION}.")
                if missing := own.keys() - set(file.keys()):
                    raise ASPError(f"{path} lacks {first_few(sorted(missing))}. {_NAME_IT}")
                values = {
                    name: paddle.to_tensor(file.get_tensor(name)).astype(one.dtype)
                    for name, one in own.items()
                }
        except safetensors.SafetensorError as error:
            raise ASPError(f"Cannot read {path}: {error}. {_NAME_IT}") from None
        return cls(selection, values, named=False)

    def save(self, folder: str, final: str) -> None:
        """Into a checkpoint that will be named `final`, unless it has a name to be loaded by."""
        if self._named:
            return
        path = Path(folder, _file_name(self._split.tensor))
        try:
            # It never changes, so all checkpoints can share one copy on disk.
            os.link(self._last_file or "", path)
        except OSError:
            arrays = {name: to_host(value) for name, value in self._values.items()}
            save_file(arrays, path, {"asp_format_version": _FORMAT_VERSION})
        self._last_file = Path(final, path.name)

    def blend(self, compute_loss: Callable[[], Any], labels: Any) -> Any:
        """Run the student by `compute_loss`, and mix its loss with its distance from the teacher."""
        calls: list[tuple[Any, Any, Any]] = []
        with hooked([self._model], lambda _, *call: calls.append(call)):
            result = compute_loss()
        if not calls:
            raise ASPError("Distillation needs compute_loss to call the model.")
        distance = sum(self._distance(*call, labels) for call in calls) / len(calls)
        loss = result[0] if isinstance(result, tuple) else result
        loss = (1 - _TEACHERS_SHARE) * loss.astype("float32") + _TEACHERS_SHARE * distance
        return (loss, *result[1:]) if isinstance(result, tuple) else loss

    def _distance(self, args: Any, kwargs: Any, output: Any, labels: Any) -> paddle.Tensor:
        logits = logits_in(output)
        with paddle.no_grad(), evaluating_with(self._model, lambda weight: self._by_id[id(weight)]):
            wanted = logits_in(self._model(*args, **kwargs))
        config, shape = config_of(self._model), logits[0].shape
        by_token = isinstance(labels, paddle.Tensor) and len(shape) > 2 and labels.shape == shape[:-1]
        counted = labels != getattr(config, "ignore_index", -100) if by_token else None
        with paddle.amp.auto_cast(False):
            problem = getattr(config, "problem_type", None)
            split = self._split.of_logits(self._model, logits[0])
            return sum(
                divergence(*pair, counted, problem, split) for pair in zip(logits, wanted, strict=True)
            ) / len(logits)


def logits_in(output: Any) -> list[paddle.Tensor]:
    if found := [one for one in predictions(output) if one.ndim > 1]:
        return found
    raise ASPError("Distillation needs a model that returns its logits, and this one returns none.")


def _parameters(model: nn.Layer) -> dict[str, paddle.Tensor]:
    return dict(_base(model).named_parameters())


def _base(model: nn.Layer) -> nn.Layer:
    return model.model if isinstance(model, LoRAModel) else model


def _file_name(tensor_group: Any) -> str:
    piece = "" if tensor_group is None else f".{tensor_group.rank + 1}-of-{tensor_group.nranks}"
    return f"{TEACHER}{piece}.safetensors"
