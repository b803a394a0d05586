"""Resumes a `split_param` optimizer one tensor at a time.

PaddleNLP first reads in full every moment and master weight of which a rank has a slice, and only then
cuts them. That takes several times the checkpoint's size on the host, and with `ignore_merge_optimizer` on
the devices.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from paddlenlp.trainer.unified_checkpoint import sharding_split_param_utils as loaders
from safetensors import safe_open

from .merge_paths import State
from .patching import replaced
from .tensors import on_current_device

Load = Callable[..., State]


@contextmanager
def loading_slices_lazily() -> Iterator[None]:
    with (
        replaced(loaders, "load_state_dict", partial(_lazy, loaders.load_state_dict)),
        replaced(loaders, "reshape_params", partial(_read_and_cut, loaders.reshape_params)),
    ):
        yield


def _lazy(
    load: Load, path: str, actions: Any, wanted: Any, device: str, ckpt_quant_stage: str = "O0"
) -> State:
    """Return, in place of each tensor of a file, a function that reads it."""
    if ckpt_quant_stage != "O0":
        # Quantized moments can be restored only together.
        return load(path, actions, wanted, device, ckpt_quant_stage)
    readers = {}
    # With ignore_merge_optimizer no index says which sharding rank's file holds a tensor.
    for file in [*_of_other_sharding_ranks(path), path] if wanted is None else [path]:
        with safe_open(file, "np") as opened:
            keys = set(opened.keys())
        for key in keys if wanted is None else keys.intersection(wanted):
            readers[key] = partial(load, file, actions, {key}, "cpu")
    return readers


def _of_other_sharding_ranks(path: str) -> list[str]:
    own = Path(path)
    same_but_for_rank = re.sub(r"shard\d+", "shard[0-9]*", own.name)
    return [str(file) for file in sorted(own.parent.glob(same_but_for_rank)) if file != own]


def _read_and_cut(cut: Load, state: State, names: State, shapes: State, slices: State) -> State:
    for key in sorted(state):
        value = state.pop(key)
        if names.get(key.partition("/")[0]) in slices:
            full = value() if isinstance(value, partial) else {key: value}
            state[key] = on_current_device(cut(full, names, shapes, slices)[key])
    return state
