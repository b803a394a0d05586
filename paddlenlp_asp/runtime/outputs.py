"""Finding tensors in what a layer gets or returns, which may be a tuple or a dict, and may hold a loss."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import paddle
from paddle import nn

IGNORED_LABEL = -100


def main_output(output: object) -> paddle.Tensor | None:
    """Return the logits or the hidden states, or the loss if there are neither."""
    tensors = list(_float_tensors(output))
    for tensor in tensors:
        if tensor.ndim > 1:
            return tensor
    return next(iter(tensors), None)


def predictions(output: object) -> list[paddle.Tensor]:
    """Return `main_output` and others of its shape, such as the start and end logits of an answer."""
    main = main_output(output)
    if main is None:
        return []
    if main.ndim != 2:
        return [main]
    return [tensor for tensor in _float_tensors(output) if tensor.shape == main.shape]


def _float_tensors(value: object) -> Iterator[paddle.Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from _float_tensors(item)
    elif is_float_tensor(value):
        yield value


def is_float_tensor(value: object) -> TypeGuard[paddle.Tensor]:
    """Return whether `value` may be hidden states, logits or a loss."""
    return isinstance(value, paddle.Tensor) and value.is_floating_point()


def forward_parameters(layer: nn.Layer) -> list[inspect.Parameter]:
    """Return the parameters of the layer's `forward`, without `self`."""
    return [param for param in inspect.signature(layer.forward).parameters.values() if param.name != "self"]


def text_reader(model: nn.Layer) -> nn.Layer:
    """Return the outermost layer that takes `input_ids`, such as the encoder inside a model of pairs."""
    if any(param.kind is param.VAR_KEYWORD for param in forward_parameters(model)):
        return model
    layers = model.sublayers(include_self=True)
    return next(
        (layer for layer in layers if "input_ids" in inspect.signature(layer.forward).parameters), model
    )


def inputs_by_name(layer: nn.Layer, args: Sequence[object], kwargs: dict[str, object]) -> dict[str, Any]:
    """Return the arguments of a call of `layer` as keywords."""
    names = [param.name for param in forward_parameters(layer)]
    return dict(zip(names, args, strict=False)) | kwargs


def first_input(args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    """Return the first argument of a call, or None if it has none."""
    return next(iter([*args, *kwargs.values()]), None)


def first_output(output: object) -> Any:
    """Return the first item of a layer's output, or the output itself if it is no tuple or list."""
    if isinstance(output, (tuple, list)) and output:
        return output[0]
    return output


def real_tokens(inputs: Mapping[str, object], pad_id: int | None, prefix: str = "") -> paddle.Tensor | None:
    """Return a tensor with True for each token that is not padding, or None if the inputs have no tokens.

    The `prefix` "decoder_" asks for the decoder's tokens of an encoder-decoder model.
    """
    mask = _matrix(inputs, prefix + "attention_mask")
    ids = _matrix(inputs, prefix + "input_ids")
    labels = _matrix(inputs, "labels")
    if mask is not None:
        values = mask.astype("float32")
        if mask.ndim == 2 or (ids is not None and ids.shape == mask.shape):
            return values > 0
        values = values.reshape([mask.shape[0], -1, mask.shape[-1]]).max(1)
        # A float mask of more dimensions may be added to the scores. Then 0 means "attend".
        attend = values.max() if mask.is_floating_point() else 1
        return values >= attend
    if not isinstance(pad_id, int):
        pad_id = IGNORED_LABEL
    if prefix and labels is not None:
        is_real = (labels != IGNORED_LABEL) & (labels != pad_id)
    elif ids is not None:
        is_real = ids != pad_id
    else:
        return None
    # Without a mask, only the end of a row is padding. The same id may also start or separate texts.
    positions = paddle.arange(1, is_real.shape[-1] + 1)
    return positions <= (is_real.astype("int64") * positions).max(-1, keepdim=True)


def _matrix(inputs: Mapping[str, object], name: str) -> paddle.Tensor | None:
    """Return the input `name` if it is a tensor of two or more dimensions."""
    value = inputs.get(name)
    if isinstance(value, paddle.Tensor) and value.ndim >= 2:
        return value
    return None
