"""Taking the padding out of a batch.

A layer's rows cannot be matched to tokens in general: a model may put the sequence first, have a decoder of
another length, or route its tokens to experts. Without padding, every row is real, whatever its order.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from ...masks.arrays import to_host
from ...runtime.outputs import real_tokens

_DECODER = "decoder_"

Inputs = dict[str, Any]


def unpadded_samples(inputs: Inputs, pad_id: int | None, has_decoder: bool) -> list[Inputs] | None:
    """Return each row as NumPy inputs without padding, or None if the inputs are not rows of tokens."""
    real = to_host(real_tokens(inputs, pad_id))
    tensors = {name: to_host(value) for name, value in inputs.items() if isinstance(value, paddle.Tensor)}
    if real is None or real.ndim != 2 or any(array.shape[:1] != real.shape[:1] for array in tensors.values()):
        return None
    of_decoder = to_host(real_tokens(inputs, pad_id, _DECODER)) if has_decoder else None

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
