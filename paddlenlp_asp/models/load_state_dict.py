"""Putting saved tensors into a model, with an error for any weight that is missing or has no place."""

from collections.abc import Callable
from functools import partial

import numpy as np
import paddle
from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils.log import logger

from ..config import DTYPES
from ..errors import ASPError, first_few
from ..masks.arrays import dtype_name, host_dtype
from ..parallel.split import ModelSplit
from ..pruning.selection import names_by_tensor
from ..runtime.offload import use_array_as_memory
from ..runtime.tensors import has_distributed_weights
from ..storage.weights import Reader


def load_state_dict(
    model: PretrainedModel, tensors: dict[str, Reader], source: str, keeps_head: bool, as_stored: bool = False
) -> dict[str, Reader]:
    """Load `tensors` one at a time, and return those that went unused. It is collective under a pipeline.

    The names of the weights that stay random, other than a pooler's, are left in `model.asp_new_weights`.

    Args:
        model: The model, whose weights are changed in place.
        tensors: The saved tensors. It is emptied, so that a pickle's arrays are freed in turn.
        source: What to call the checkpoint in messages.
        keeps_head: Whether the head, too, must come from the checkpoint.
        as_stored: Whether a parameter takes over its array and that array's dtype.
    """
    # The two sides are matched by short names, which lack the backbone's prefix.
    prefix = f"{model.base_model_prefix}."
    saved_names = {name.removeprefix(prefix): name for name in tensors}
    tensors = {short_name: tensors.pop(name) for short_name, name in saved_names.items()}
    _match_fusion(model, tensors)
    state = model.state_dict()
    backbone = {name for name in state if name.startswith(prefix)} or set(state)
    # Masked-LM checkpoints come without a pooler, which only a classifier trains.
    lacks_pooler = not any(name.startswith("pooler.") for name in tensors)
    parameters = set(model.parameters())
    splits = _tensor_parallel_splits(model, list(state))

    new_weights = []
    missing = []
    for target, tied_names in names_by_tensor(model).items():
        name = tied_names[0]
        short_names = [tied_name.removeprefix(prefix) for tied_name in tied_names]
        readers = [tensors.pop(short_name) for short_name in short_names if short_name in tensors]
        is_new_head = name not in backbone and not keeps_head
        may_be_new = is_new_head or (lacks_pooler and short_names[0].startswith("pooler."))
        if readers:
            array = readers[0]()
            if name in splits:
                array = splits[name](array)
            if list(array.shape) == target.shape:
                assign(target, array, as_stored and target in parameters)
                continue
            if not may_be_new:
                raise ASPError(
                    f"{source} has {name} as {list(array.shape)}, but the model needs {target.shape}."
                )
        elif target not in parameters:
            # The model has computed this buffer for itself.
            continue
        if may_be_new:
            new_weights.append(name)
        else:
            missing.append(name)

    class_name = type(model).__name__
    if missing:
        raise ASPError(f"{source} lacks weights that {class_name} needs: {first_few(missing)}.")
    strays = _take_strays(tensors, {_layer_of(name.removeprefix(prefix)) for name in backbone})
    if strays:
        raise ASPError(f"{source} has weights that {class_name} has no place for: {first_few(strays)}.")
    model.asp_new_weights = [name for name in new_weights if "pooler" not in name.split(".")]
    if new_weights:
        logger.warning(f"Not in {source}, and newly initialised: {first_few(new_weights, 6)}.")
    # A pipeline stage leaves the other stages' weights unused.
    unused = set.intersection(*ModelSplit.of(model).gather_from_stages([set(tensors)]))
    return {saved_names.get(name, name): tensors[name] for name in tensors if name in unused}


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def _take_strays(leftover: dict[str, Reader], backbone_layers: set[str]) -> list[str]:
    """Remove the tensors of the backbone's layers from `leftover`, and name those that change the result.

    An example is a bias that PaddleNLP's layer lacks.
    """
    strays = []
    for name in list(leftover):
        if _layer_of(name) in backbone_layers:
            read = leftover.pop(name)
            # LoRA's restore_original_model gives each layer a bias of zeros.
            if not name.endswith(".bias") or read().any():
                strays.append(name)
    return strays


def _match_fusion(model: PretrainedModel, tensors: dict[str, Reader]) -> None:
    """Fuse or split the QKV and FFN weights in place, where the model's config differs from the saved one."""
    find_actions = partial(model.get_fuse_or_split_param_convert_actions, model.config, list(tensors))
    fusions, _ = find_actions(is_fuse=True, ignore_error=True)
    for (*parts, fused), fuse in fusions.items():
        tensors[fused] = partial(_read_fused, fuse, [tensors.pop(part) for part in parts])
    splits, _ = find_actions(is_fuse=False, ignore_error=True)
    for (*parts, fused), split in splits.items():
        read = tensors.pop(fused)
        for index, part in enumerate(parts):
            tensors[part] = partial(_read_part, split, read, index)


def _read_fused(fuse: Callable[[list[np.ndarray]], np.ndarray], parts: list[Reader]) -> np.ndarray:
    return fuse([read() for read in parts])


def _read_part(split: Callable[[np.ndarray], list[np.ndarray]], read: Reader, index: int) -> np.ndarray:
    return split(read())[index]


def _tensor_parallel_splits(
    model: PretrainedModel, names: list[str]
) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    """Return, for each weight that is split, the function that cuts this rank's shard from it."""
    # A distributed tensor takes the full value, and keeps its own shard.
    if model.config.tensor_parallel_degree <= 1 or has_distributed_weights(model):
        return {}
    return model.get_tensor_parallel_convert_actions(model.config, names, ignore_error=True)


def assign(target: paddle.Tensor, array: np.ndarray, as_stored: bool = False) -> None:
    """Give `target` the values of `array`, and with `as_stored` its dtype too if that is a model's."""
    dtype = dtype_name(target)
    if as_stored:
        if array.dtype.name in DTYPES:
            dtype = array.dtype.name
        use_array_as_memory(target, np.array(array, dtype, order="C"))
    else:
        target.set_value(np.asarray(array, dtype, order="C").view(host_dtype(target)))
