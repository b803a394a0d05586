"""Writing tensors that are on the host already, without the copies that Paddle and PaddleNLP make."""

import pickle
from typing import Any

import numpy as np

from ..masks.arrays import to_host


def write_pdparams(state: dict[str, Any], path: str) -> None:
    """Write the same file as `paddle.save` does for a state dict."""
    arrays = {key: to_host(tensor) for key, tensor in state.items()}
    names = {key: tensor.name for key, tensor in state.items()}
    with open(path, "wb") as file:
        _CopylessPickler(file, protocol=5).dump(arrays | {"StructuredToParameterName@@": names})


class _CopylessPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray) or not value.size:
            return NotImplemented
        # NumPy's classic form, which every loader admits, with a view in place of its copy of the bytes.
        classic = np.empty(0).__reduce__()
        data = pickle.PickleBuffer(value.reshape(-1).view(np.uint8).data.toreadonly())
        return classic[0], classic[1], (1, value.shape, value.dtype, False, data)
