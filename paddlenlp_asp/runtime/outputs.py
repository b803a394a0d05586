"""Finding tensors in what a layer gets or returns, which may be a tuple or a dict, and may hold a loss."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import paddle
from paddle import nn

IGNORED_LABEL = -100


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


def real_tokens(inputs: Mapping[str, Any], pad_id: int | None, prefix: str = "") -> Any:
    """Return a tensor with True for each token that is not padding, or None if the inputs have no tokens."""
    mask, ids = (_matrix(inputs.get(prefix + name)) for name in ("attention_mask", "input_ids"))
    if mask is not None and (mask.ndim == 2 or (ids is not None and ids.shape == mask.shape)):
        return mask.astype("float32") > 0
    if mask is not None:
        # A float mask of more dimensions may be added to the scores. Then 0 means "attend".
        values = mask.astype("float32").reshape([mask.shape[0], -1, mask.shape[-1]]).max(1)
        return values >= (values.max() if mask.is_floating_point() else 1)
    if prefix and (labels := _matrix(inputs.get("labels"))) is not None:
        flags = (labels != IGNORED_LABEL) & (labels != (IGNORED_LABEL if pad_id is None else pad_id))
    elif ids is None:
        return None
    else:
        flags = ids != (pad_id if isinstance(pad_id, int) else -1)
    # Without a mask, only the end of a row is padding. The same id may also start or separate texts.
    positions = paddle.arange(1, flags.shape[-1] + 1)
    return positions <= (flags.astype("int64") * positions).max(-1, keepdim=True)


def _matrix(value: Any) -> Any:
    return value if isinstance(value, paddle.Tensor) and value.ndim >= 2 else None
