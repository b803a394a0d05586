"""What a semi-auto parallel run saves besides its distributed checkpoint."""

import copy
import os

import paddle
from paddle import distributed, nn

from ..parallel.mesh import is_here
from ..upstream.ranks import fail_together
from ..upstream.tensors import host_copy, local
from .writing import write_pdparams


def save_config(model: nn.Layer, folder: str) -> None:
    """It holds the sparsity settings, which a resume checks."""
    if distributed.get_rank() == 0 and hasattr(getattr(model, "config", None), "save_pretrained"):
        config = copy.deepcopy(model.config)
        name = type(model).__name__.removesuffix("Auto").removesuffix("3D")
        config.update({"tensor_parallel_degree": 1, "tensor_parallel_rank": 0, "architectures": [name]})
        config.save_pretrained(folder)


def save_whole_model(model: nn.Layer, folder: str) -> None:
    """An ordinary PaddleNLP model. A device holds one whole weight at a time."""
    state = {}
    for name, tensor in model.state_dict().items():
        whole = _on_rank_0(tensor)
        if distributed.get_rank() == 0:
            state[name] = host_copy(whole)
    with fail_together():
        save_config(model, folder)
        if state:
            write_pdparams(state, os.path.join(folder, "model_state.pdparams"))


def _on_rank_0(tensor: paddle.Tensor) -> paddle.Tensor:
    if not tensor.is_dist():
        return tensor
    mesh = tensor.process_mesh
    with paddle.no_grad():
        whole = distributed.reshard(tensor, mesh, [distributed.Replicate()] * mesh.ndim)
    whole = local(whole) if is_here(tensor) else whole
    if 0 not in mesh.process_ids and distributed.get_rank() == mesh.process_ids[0]:
        distributed.send(whole, 0)
    elif 0 not in mesh.process_ids and distributed.get_rank() == 0:
        whole = paddle.empty(tensor.shape, tensor.dtype)
        distributed.recv(whole, mesh.process_ids[0])
    return whole
