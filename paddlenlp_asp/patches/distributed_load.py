"""`paddle.distributed.load_state_dict` writes into weights in place, and tells nobody."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

from .patching import wrap


@functools.cache
def on_distributed_load(notice: Callable[[Any], None]) -> None:
    """From now on, call `notice` with each tensor that is about to be loaded."""

    def tell(state: Any) -> None:
        for value in state.values():
            visit = tell if isinstance(value, dict) else notice
            visit(getattr(value, "local_tensor", value))

    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tell(kwargs["state_dict"] if "state_dict" in kwargs else args[0])
        return original(*args, **kwargs)

    # Wrap its two inner loaders, so that it does not matter how the user has imported it.
    module = import_module("paddle.distributed.flex_checkpoint.dcp.load_state_dict")
    for name in ("local_load_state_dict", "load_state_dict_impl"):
        wrap(module, name, around)
