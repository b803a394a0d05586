"""Writing tensors that are on the host already, without the copies that Paddle and PaddleNLP make."""

import io
import os
import pickle
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from safetensors import SafetensorError

from ..masks.arrays import to_host


def write_pdparams(state: dict[str, Any], path: str) -> None:
    """What `paddle.save` writes for a state dict."""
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


@contextmanager
def naming_the_file(folder: str | os.PathLike[str]) -> Iterator[None]:
    """A write that fails, as on a full disk, does not say to which file. Its stack does."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        if getattr(error, "filename", None):
            raise
        file = _file_being_written(error)
        if file is None and not getattr(error, "errno", None):
            raise
        reason = getattr(error, "strerror", None) or str(error)
        raise OSError(getattr(error, "errno", None), reason, os.fspath(file or folder)) from error


def _file_being_written(error: BaseException) -> str | None:
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if isinstance(error, SafetensorError) and "filename" in frame.f_locals:
            return frame.f_locals["filename"]
        files = [value for value in frame.f_locals.values() if isinstance(value, io.IOBase)]
        if files and isinstance(name := getattr(files[-1], "name", None), str):
            return name
    return None
