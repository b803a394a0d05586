"""Taking the padding out of a batch.

A layer's rows cannot be matched to tokens in general: a model may put the sequence first, have a decoder of
another length, or route its tokens to experts. Without padding, every row is real, whatever its order.
"""

from collections.abc import Iterator
from typing import Any, TypeGuard

import numpy as np
import paddle

from ...masks.arrays import to_host

_DECODER = "decoder_"
_IGNORED_LABEL = -100

Inputs = dict[str, Any]


def real_tokens(inputs: Inputs, pad_id: int | None, prefix: str = "") -> np.ndarray | None:
    """Return True for each token that is not padding, or None if the inputs hold no tokens."""
    mask, ids = inputs.get(f"{prefix}attention_mask"), inputs.get(f"{prefix}input_ids")
    if _is_matrix(mask):
        values = to_host(mask.astype("float32"))
        if _is_matrix(ids) and ids.shape == mask.shape:
            return values > 0
        # A float mask of more dimensions is added to the scores, so 0 means "attend".
        additive = mask.is_floating_point() and mask.ndim > 2 and values.max() <= 0
        return (values >= 0 if additive else values > 0).reshape(len(values), -1, mask.shape[-1]).any(1)
    if prefix and _is_matrix(labels := inputs.get("labels")):
        values = to_host(labels)
        return _up_to_last((values != _IGNORED_LABEL) & (values != pad_id))
    return _up_to_last(to_host(ids) != pad_id) if _is_matrix(ids) else None


def unpadded_samples(inputs: Inputs, pad_id: int | None, has_decoder: bool) -> list[Inputs] | None:
    """Return each row as NumPy inputs without padding, or None if the inputs are not rows of tokens."""
    real = real_tokens(inputs, pad_id)
    tensors = {name: to_host(value) for name, value in inputs.items() if isinstance(value, paddle.Tensor)}
    if real is None or real.ndim != 2 or any(array.shape[:1] != real.shape[:1] for array in tensors.values()):
        return None
    of_decoder = real_tokens(inputs, pad_id, _DECODER) if has_decoder else None

    def trimmed(row: int) -> Iterator[tuple[str, np.ndarray]]:
        for name, array in tensors.items():
            tokens = of_decoder if has_decoder and name.startswith((_DECODER, "labels")) else real
            yield name, array[row] if tokens is None else _trimmed(name, array[row], tokens[row])

    wanted = real.any(1) if of_decoder is None else real.any(1) & of_decoder.any(1)
    return [inputs | dict(trimmed(row)) for row in np.flatnonzero(wanted)]


def _trimmed(name: str, row: np.ndarray, real: np.ndarray) -> np.ndarray:
    axes = {"attention_mask": [-1, -2], "position_ids": [-1]}.get(name.removeprefix(_DECODER), [0])
    for axis in axes[: row.ndim]:
        if row.shape[axis] == len(real):
            row = row.compress(real, axis)
    return row


def _up_to_last(flags: np.ndarray) -> np.ndarray:
    """Without a mask, only the end of a row is padding. The same id may also start or separate texts."""
    return np.logical_or.accumulate(flags[..., ::-1], -1)[..., ::-1]


def _is_matrix(value: Any) -> TypeGuard[paddle.Tensor]:
    return isinstance(value, paddle.Tensor) and value.ndim >= 2
