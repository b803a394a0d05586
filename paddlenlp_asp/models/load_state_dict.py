"""Putting saved tensors into a model, with an error for any weight that is missing or has no place."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils.log import logger

from ..config import DTYPES
from ..errors import ASPError, first_few
from ..masks.arrays import dtype_name
from ..parallel.split import ModelSplit
from ..pruning.selection import names_by_tensor
from ..runtime.offload import use_array_as_memory
from ..storage.weights import Reader


def load_state_dict(
    model: PretrainedModel, tensors: dict[str, Reader], source: str, keeps_head: bool, as_stored: bool = False
) -> dict[str, Reader]:
    """Load `tensors` one at a time, and return those that went unused.

    With `keeps_head` the head, too, must come from the checkpoint. With `as_stored`, a parameter takes over
    its array and that array's dtype. `tensors` is emptied, so that a pickle's arrays are freed in turn.
    """
    prefix, kind = f"{model.base_model_prefix}.", type(model).__name__
    saved_names = {name.removeprefix(prefix): name for name in tensors}
    tensors = _match_fusion(model, {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors)})
    state = model.state_dict()
    has_head = any(name.startswith(prefix) for name in state)
    # Masked-LM checkpoints come without a pooler, which only a classifier trains.
    optional = () if any(name.startswith("pooler.") for name in tensors) else ("pooler.",)
    parameters = set(map(id, model.parameters()))
    splits = _tensor_parallel_splits(model, list(state))

    fresh: list[str] = []
    missing: list[str] = []
    for name, *others in names_by_tensor(model).values():
        target = state[name]
        short_names = [alias.removeprefix(prefix) for alias in (name, *others)]
        is_head = has_head and not name.startswith(prefix)
        may_be_new = (is_head and not keeps_head) or short_names[0].startswith(optional)
        found = [tensors.pop(short) for short in short_names if short in tensors]
        if not found:
            if id(target) in parameters:
                (fresh if may_be_new else missing).append(name)
            continue
        array = found[0]()
        array = splits[name](array) if name in splits else array
        if list(array.shape) == list(target.shape):
            assign(target, array, as_stored and id(target) in parameters)
        elif may_be_new:
            fresh.append(name)
        else:
            raise ASPError(f"{source} has {name} as {list(array.shape)}, but the model needs {target.shape}.")

    if missing:
        raise ASPError(f"{source} lacks weights that {kind} needs: {first_few(missing)}.")
    # Dropping a weight of a backbone layer, such as a bias that PaddleNLP lacks, would change the result.
    backbone = [name for name in state if name.startswith(prefix) or not has_head]
    layers = {name.removeprefix(prefix).rpartition(".")[0] for name in backbone}
    # LoRA's restore_original_model gives each layer a bias of zeros.
    for name in [name for name in tensors if name.rpartition(".")[0] in layers and name.endswith(".bias")]:
        if not tensors[name]().any():
            del tensors[name]
    if stray := [name for name in tensors if name.rpartition(".")[0] in layers]:
        raise ASPError(f"{source} has weights that {kind} has no place for: {first_few(stray)}.")
    model.asp_new_weights = [name for name in fresh if ".pooler." not in f".{name}"]
    if fresh:
        logger.warning(f"Not in {source}, and newly initialised: {first_few(fresh, 6)}.")
    # A pipeline stage leaves the other stages' weights unused.
    split = ModelSplit.of(model)
    stages = Counter(split.gather_from_stages(list(tensors)))
    unused = (name for name in tensors if stages[name] == (split.pipeline.nranks if split.pipeline else 1))
    return {saved_names.get(name, name): tensors[name] for name in unused}


def _match_fusion(model: PretrainedModel, tensors: dict[str, Reader]) -> dict[str, Reader]:
    """Fuse or split the QKV and FFN weights, where the model's config differs from the checkpoint's."""
    tensors = dict(tensors)
    names = list(tensors)
    for fuse in (True, False):
        actions, _ = model.get_fuse_or_split_param_convert_actions(model.config, names, fuse, True)
        for (*parts, fused), action in actions.items():
            if fuse:
                tensors[fused] = partial(_fused, action, [tensors.pop(part) for part in parts])
            else:
                read = tensors.pop(fused)
                tensors.update({part: partial(_split, action, read, i) for i, part in enumerate(parts)})
    return tensors


def _fused(action: Callable[..., Any], parts: list[Reader]) -> np.ndarray:
    return action([read() for read in parts])


def _split(action: Callable[..., Any], read: Reader, index: int) -> np.ndarray:
    return action(read())[index]


def _tensor_parallel_splits(model: PretrainedModel, names: list[str]) -> dict[str, Callable[..., Any]]:
    # A distributed tensor takes the full value, and keeps its own shard.
    if model.config.tensor_parallel_degree <= 1 or any(weight.is_dist() for weight in model.parameters()):
        return {}
    return model.get_tensor_parallel_convert_actions(model.config, names, ignore_error=True)


def assign(target: paddle.Tensor, array: np.ndarray, as_stored: bool = False) -> None:
    dtype = dtype_name(target)
    if as_stored:
        use_array_as_memory(
            target, np.array(array, array.dtype.name if array.dtype.name in DTYPES else dtype, order="C")
        )
    elif dtype == "bfloat16":
        target.set_value(np.array(array, ml_dtypes.bfloat16, order="C").view(np.uint16))
    else:
        target.set_value(np.asarray(array, dtype, order="C"))
