"""Finding the main tensor in what a layer gets or returns: a tuple or a dict, with or without a loss."""

from collections.abc import Iterator, Mapping
from typing import Any

import paddle


def main_output(output: Any) -> paddle.Tensor | None:
    """The logits or hidden states. Failing those, the loss."""
    tensors = list(_float_tensors(output))
    return next((one for one in tensors if one.ndim > 1), next(iter(tensors), None))


def predictions(output: Any) -> list[paddle.Tensor]:
    """`main_output` and its twins, such as the end logits beside the start logits of question answering."""
    main = main_output(output)
    if main is None or main.ndim != 2:
        return [] if main is None else [main]
    return [one for one in _float_tensors(output) if one.shape == main.shape]


def _float_tensors(value: Any) -> Iterator[paddle.Tensor]:
    if isinstance(value, paddle.Tensor):
        if value.is_floating_point():
            yield value
    elif isinstance(value, (Mapping, tuple, list)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _float_tensors(item)


def first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else next(iter(kwargs.values()), None)


def first_output(output: Any) -> Any:
    return output[0] if isinstance(output, (tuple, list)) and output else output
