"""Running an ONNX file in onnxruntime. It needs no Paddle."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ASPError, summary

CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4


def require_packages(*names: str) -> None:
    if lacking := [name for name in names if not find_spec(name)]:
        raise ASPError(f"This needs {' and '.join(lacking)}: install this package as '.[onnx]'.")


def open_session(path: Path, provider: Any = CPU, **settings: Any) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    for name, value in {"log_severity_level": _FATAL_ONLY, **settings}.items():
        setattr(options, name, value)
    # Sessions take turns, and the waiting threads of one would take the cores from the next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with naming_runtime_errors(path):
        return onnxruntime.InferenceSession(path, options, providers=[provider])


def run_onnx(session: Any, batch: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Add what a graph needs although a tokenizer leaves it out. A text is the only choice of a question."""
    ones = np.ones_like(batch["input_ids"])
    batch = {"attention_mask": ones, "token_type_ids": 0 * ones} | batch
    shapes = {
        given.name: (len(ones), *[-1] * (len(given.shape) - 2), ones.shape[-1])
        for given in session.get_inputs()
    }
    return session.run(None, {name: batch[name].reshape(shape) for name, shape in shapes.items()})


@contextmanager
def naming_runtime_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (ASPError, MemoryError):
        raise
    except Exception as error:  # onnxruntime's errors share no class
        raise ASPError(f"onnxruntime cannot run {path}: {summary(error)}") from error
