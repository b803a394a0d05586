"""What Paddle has for a GPU, but not for a plugin device."""

import ctypes
from types import SimpleNamespace

import numpy as np
import paddle
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_storage
from paddle.distributed.fleet.utils import tensor_fusion_helper
from paddle.optimizer import fusion_utils
from paddlenlp.trainer import trainer

from paddlenlp_asp.cpu_backend.operations import _concat
from paddlenlp_asp.runtime.patching import patch, wrap
from tests.device.simulator import NAME, counters


def install():
    for module in (tensor_fusion_helper, fusion_utils):
        module.alignment[NAME] = module.alignment["gpu"]
    # Or offload_optim would never bring the optimizer's state back to the device.
    patch(trainer, "get_env_device", lambda: NAME)
    patch(group_sharded_storage, "cvt_to_device", _to_device)
    patch(paddle.incubate, "softmax_mask_fuse_upper_triangle", _causal_softmax)
    patch(paddle._C_ops, "c_softmax_with_cross_entropy", _parallel_cross_entropy)
    patch(paddle.linalg, "eigh", _eigh)
    patch(paddle.device, "get_device_properties", _properties)
    for name in ("c_identity", "c_concat", "c_split"):
        wrap(paddle._C_ops, name, _in_fp32)


def _properties(device):
    return SimpleNamespace(total_memory=counters().capacity or 80 << 30)


def _to_device(tensor, index, blocking=True):
    return tensor._copy_to(paddle.CustomPlace(NAME, index), blocking)


def _causal_softmax(scores):
    future = paddle.full(scores.shape[-2:], -1e4, scores.dtype).triu(1)
    return paddle.nn.functional.softmax(scores + future)


def _eigh(matrix):
    """By NumPy, which is twenty times as fast, and with the workspace that cuSOLVER would take."""
    matrix, _workspace = matrix.contiguous(), paddle.empty([2, *matrix.shape], matrix.dtype)
    element = {paddle.float32: ctypes.c_float, paddle.float64: ctypes.c_double}[matrix.dtype]
    values = np.ctypeslib.as_array(
        ctypes.cast(matrix.data_ptr(), ctypes.POINTER(element)), list(matrix.shape)
    )
    return tuple(map(paddle.to_tensor, np.linalg.eigh(values)))


def _parallel_cross_entropy(logits, labels, ignored, group_id, rank, count):
    """Paddle's own for plugins fails on other ranks' labels. As on a GPU, no logits are gathered."""
    logits, width = logits.astype("float32"), logits.shape[-1]
    own_labels = labels - rank * width
    is_own = ((own_labels >= 0) & (own_labels < width)).astype("float32")
    picked = paddle.take_along_axis(logits, own_labels.clip(0, width - 1), -1) * is_own
    totals = _concat(logits.logsumexp(-1, keepdim=True), rank, count, group_id)
    loss = totals.logsumexp(-1, keepdim=True) - _concat(picked, rank, count, group_id).sum(-1, keepdim=True)
    return None, loss * (labels != ignored).astype("float32")


def _in_fp32(operation, tensor, *args):
    """Paddle's tensor-parallel kernels for plugin devices lack bf16."""
    if tensor.dtype != paddle.bfloat16:
        return operation(tensor, *args)
    with paddle.amp.auto_cast(False):
        return operation(tensor.astype("float32"), *args).astype("bfloat16")
