"""Running an ONNX file in onnxruntime. It needs no Paddle."""

from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..errors import ASPError, explaining

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

Feed = dict[str, np.ndarray]
"""A graph's inputs by name."""

CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4


def require_packages(*names: str) -> None:
    """Raise unless these packages of the extra `onnx` are installed."""
    missing = [name for name in names if not find_spec(name)]
    if missing:
        raise ASPError(f"This needs {' and '.join(missing)}: install this package as '.[onnx]'.")


def open_session(
    path: Path, provider: str | tuple[str, dict[str, bool]] = CPU, **settings: object
) -> "InferenceSession":
    """Open a file on a provider, which may come with its options. `settings` are `SessionOptions`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    for name, value in settings.items():
        setattr(options, name, value)
    # Sessions take turns, and the waiting threads of one would take the cores from the next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with naming_runtime_errors(path):
        return onnxruntime.InferenceSession(path, options, providers=[provider])


def run_onnx(session: "InferenceSession", batch: Feed) -> list[np.ndarray]:
    """Return a graph's outputs. The inputs that it needs and a tokenizer leaves out get their defaults."""
    ones = np.ones_like(batch["input_ids"])
    batch = {"attention_mask": ones, "token_type_ids": 0 * ones} | batch
    feed = {}
    for entry in session.get_inputs():
        feed[entry.name] = batch[entry.name]
        if len(entry.shape) > ones.ndim:
            # For multiple choice, each text is the only choice of a question.
            feed[entry.name] = batch[entry.name][:, None]
    return session.run(None, feed)


def naming_runtime_errors(path: Path) -> AbstractContextManager[None]:
    """Turn an error of onnxruntime into one that names the file."""
    return explaining(f"onnxruntime cannot run {path}")
