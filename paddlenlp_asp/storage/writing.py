"""Writing a state that is on the host without another copy, and a semi-auto parallel model as a plain one."""

import copy
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import distributed, nn

from ..masks.arrays import to_host
from ..parallel.mesh import is_on_this_rank
from ..runtime.ranks import fail_together
from ..runtime.tensors import host_copy, whole


def write_pdparams(state: dict[str, paddle.Tensor], path: str | Path) -> None:
    """Write the same file as `paddle.save` does for a state dict."""
    arrays = {key: to_host(tensor) for key, tensor in state.items()}
    names = {key: tensor.name for key, tensor in state.items()}
    with open(path, "wb") as file:
        _CopylessPickler(file, protocol=5).dump(arrays | {"StructuredToParameterName@@": names})


class _CopylessPickler(pickle.Pickler):
    """Writes an array straight from its memory. NumPy's own pickling copies it first."""

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, np.ndarray) or not value.size:
            return NotImplemented
        # NumPy's classic form, which every loader admits, with a view in place of its copy of the bytes.
        rebuild_and_arguments = np.empty(0).__reduce__()[:2]
        data = pickle.PickleBuffer(value.reshape(-1).view(np.uint8).data.toreadonly())
        return *rebuild_and_arguments, (1, value.shape, value.dtype, False, data)


def save_config(model: nn.Layer, folder: str | Path) -> None:
    """Save the model's config, which holds the sparsity settings that a resume checks."""
    if distributed.get_rank() == 0 and hasattr(getattr(model, "config", None), "save_pretrained"):
        config = copy.deepcopy(model.config)
        name = type(model).__name__.removesuffix("Auto").removesuffix("3D")
        config.update({"tensor_parallel_degree": 1, "tensor_parallel_rank": 0, "architectures": [name]})
        config.save_pretrained(folder)


def save_unsharded_model(model: nn.Layer, folder: Path) -> None:
    """Save an ordinary PaddleNLP model. A device holds only one unsharded weight at a time."""
    state = {}
    for name, tensor in model.state_dict().items():
        full = _on_rank_0(tensor)
        if distributed.get_rank() == 0:
            state[name] = host_copy(full)
    with fail_together():
        save_config(model, folder)
        if state:
            write_pdparams(state, Path(folder, "model_state.pdparams"))


def _on_rank_0(tensor: paddle.Tensor) -> paddle.Tensor:
    """Gather a distributed tensor. It is collective, and only rank 0 may use the result."""
    with paddle.no_grad():
        full = whole(tensor) if is_on_this_rank(tensor) else paddle.empty(tensor.shape, tensor.dtype)
    if tensor.is_dist() and 0 not in tensor.process_mesh.process_ids:
        # The tensor is on a later pipeline stage.
        distributed.broadcast(full, tensor.process_mesh.process_ids[0])
    return full
