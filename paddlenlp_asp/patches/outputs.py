"""Finding tensors in what a layer gets or returns, which may be a tuple or a dict, and may hold a loss."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import paddle
from paddle import nn


def main_output(output: Any) -> paddle.Tensor | None:
    """Return the logits or the hidden states, or the loss if there are neither."""
    tensors = list(_float_tensors(output))
    return next((tensor for tensor in tensors if tensor.ndim > 1), next(iter(tensors), None))


def predictions(output: Any) -> list[paddle.Tensor]:
    """Return `main_output` and others of its shape, such as the start and end logits of an answer."""
    main = main_output(output)
    if main is None or main.ndim != 2:
        return [] if main is None else [main]
    return [tensor for tensor in _float_tensors(output) if tensor.shape == main.shape]


def _float_tensors(value: Any) -> Iterator[paddle.Tensor]:
    if isinstance(value, paddle.Tensor):
        if value.is_floating_point():
            yield value
    elif isinstance(value, (Mapping, tuple, list)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _float_tensors(item)


def forward_parameters(layer: nn.Layer) -> list[inspect.Parameter]:
    return [param for param in inspect.signature(layer.forward).parameters.values() if param.name != "self"]


def inputs_by_name(layer: nn.Layer, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((param.name for param in forward_parameters(layer)), args, strict=False)) | kwargs


def first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else next(iter(kwargs.values()), None)


def first_output(output: Any) -> Any:
    return output[0] if isinstance(output, (tuple, list)) and output else output
