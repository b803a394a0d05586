"""Timing several models side by side, and ONNX files on the best provider that really runs them."""

import ctypes
import json
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from timeit import timeit
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from tqdm import tqdm

from ..errors import ASPError
from .onnx_runtime import CPU, naming_runtime_errors, open_session

if TYPE_CHECKING:
    from onnxruntime import NodeArg

TENSORRT = "TensorrtExecutionProvider"
CUDA = "CUDAExecutionProvider"
INSTALL = "Install this package as '.[tensorrt]', in an environment without Paddle."
# The user of an embedder or a reranker fetches only these, and not the state of each token.
_POOLED_OUTPUTS = ("sentence_embedding", "scores")
# No family pads with it.
_ANY_TOKEN = 5
_FEWEST_TURNS = 5
_MOST_TURNS = 200
_Key = TypeVar("_Key")
_Case = tuple[Path, bool | None, int]
"""A file, whether it gets sparse kernels, and the tokens in each of its texts."""


@dataclass(frozen=True)
class Timing:
    """The time that one file takes for one batch.

    Attributes:
        sparsity: Whether TensorRT was allowed its sparse kernels. None for the providers that have none.
        milliseconds: The median.
        tokens: The length of each text. A graph of a fixed length has its own.
    """

    file: str
    provider: str
    batch_size: int
    sparsity: bool | None
    milliseconds: float
    quartiles: tuple[float, float]
    tokens: int


class _ProviderError(ASPError):
    """A provider cannot start, whatever the file."""


def time_files(
    files: Sequence[Path],
    batch_sizes: Sequence[int],
    length: int,
    providers: Sequence[str] = (TENSORRT, CUDA, CPU),
) -> tuple[list[Timing], list[str]]:
    """Return the timings from the first of `providers` that runs any file, and each failure on the way."""
    import onnxruntime

    failures: list[str] = []
    timings: list[Timing] = []
    for provider in providers:
        if provider in onnxruntime.get_available_providers() and not timings:
            try:
                if provider != CPU:
                    _load_libraries(provider)
                for size in tqdm(batch_sizes, desc="Timing", unit=" batch sizes"):
                    timings += _time_on(provider, files, size, length, failures)
            except _ProviderError as error:
                failures.append(f"{provider} failed: {error}")
    return timings, failures


def _load_libraries(provider: str) -> None:
    """Load the libraries that pip has installed, which are on no search path. Raise if one is missing."""
    import onnxruntime

    with suppress(AttributeError, ImportError):
        onnxruntime.preload_dlls()
        import_module("tensorrt")
    name = provider.removesuffix("ExecutionProvider").lower()
    plugin = Path(onnxruntime.__file__).parent / f"capi/libonnxruntime_providers_{name}.so"
    # Only onnxruntime may load the plugin itself. It would tell what that lacks only in its log.
    needs = subprocess.run(["ldd", plugin], capture_output=True, text=True).stdout
    for library in re.findall(r"(\S+) => not found", needs):
        try:
            ctypes.CDLL(library)
        except OSError:
            raise _ProviderError(f"the library {library} is missing. {INSTALL}") from None


def _time_on(
    provider: str, files: Sequence[Path], size: int, length: int, failures: list[str]
) -> list[Timing]:
    """Time one batch size. A file that a GPU cannot run is left out, and gets a line in `failures`."""
    sparsities = [False, True] if provider == TENSORRT else [None]
    runs: dict[_Case, Callable[[], object]] = {}
    for file in files:
        try:
            # TensorRT chooses its kernels for one shape, so each size has sessions of its own.
            runs |= dict(_prepare_run(file, sparsity, provider, size, length) for sparsity in sparsities)
        except ASPError as error:
            if provider == CPU or isinstance(error, _ProviderError):
                raise
            failures.append(f"{provider} failed on one file: {error}")
    return [
        Timing(str(file), provider, size, sparsity, median, (low, high), tokens)
        for (file, sparsity, tokens), (low, median, high) in time_in_turns(runs).items()
    ]


def _prepare_run(
    file: Path, sparsity: bool | None, provider: str, size: int, length: int
) -> tuple[_Case, Callable[[], object]]:
    """Return a case and a function that runs its batch. Raise if another provider does the work."""
    from onnxruntime import GraphOptimizationLevel

    options = {}
    level = GraphOptimizationLevel.ORT_ENABLE_ALL
    if sparsity is not None:
        # With an option for a precision, TensorRT would choose the types itself, and not take the file's.
        options["trt_sparsity_enable"] = sparsity
        level = GraphOptimizationLevel.ORT_DISABLE_ALL
    with TemporaryDirectory() as scratch, naming_runtime_errors(file):
        session = open_session(
            file,
            (provider, options),
            graph_optimization_level=level,
            enable_profiling=True,
            profile_file_prefix=f"{scratch}/profile",
        )
        if provider not in session.get_providers():
            raise _ProviderError("it does not start. Check the GPU and its driver with nvidia-smi.")
        session.disable_fallback()
        feed = {entry.name: _input_for(entry, size, length) for entry in session.get_inputs()}
        results = [entry.name for entry in session.get_outputs() if entry.name in _POOLED_OUTPUTS]
        run = partial(session.run, results or None, feed)
        run()
        events = json.loads(Path(session.end_profiling()).read_text())
    for event in events:
        details = event.get("args", {})
        if re.search("MatMul|Gemm|Attention", details.get("op_name", "")) and details["provider"] != provider:
            raise ASPError(f"{details['provider']} ran {file} instead.")
    tokens = next(iter(feed.values())).shape[-1]
    return (file, sparsity, tokens), run


def _input_for(entry: "NodeArg", size: int, length: int) -> np.ndarray:
    """Make up one input for texts without padding. Their ids do not change the time."""
    wanted = [size, *[1] * (len(entry.shape) - 2), length]
    shape = list(entry.shape)
    for axis, fixed in enumerate(entry.shape):
        if not isinstance(fixed, int):
            shape[axis] = wanted[axis]
    if shape[:1] != [size]:
        raise ASPError(
            f"The input {entry.name} has the fixed shape {entry.shape}, so no batch of {size} fits."
        )
    # onnxruntime spells a type as in "tensor(int64)", and its "float" is float32.
    dtype = entry.type.replace("(float)", "(float32)").removeprefix("tensor(").removesuffix(")")
    value = {"input_ids": _ANY_TOKEN, "attention_mask": 1}.get(entry.name, 0)
    return np.full(shape, value, dtype)


def time_in_turns(runs: Mapping[_Key, Callable[[], object]]) -> dict[_Key, list[float]]:
    """Return the lower quartile, the median and the upper quartile of each run's time, in milliseconds.

    They take turns, so that a slow spell of the machine meets them all.
    """
    for run in runs.values():
        run()
    turns: list[list[float]] = []
    # Each run gets about a second.
    deadline = perf_counter() + len(runs)
    while len(turns) < _FEWEST_TURNS or (len(turns) < _MOST_TURNS and perf_counter() < deadline):
        turns.append([1000 * timeit(run, number=1) for run in runs.values()])
    return dict(zip(runs, np.percentile(turns, [25, 50, 75], 0).T.tolist(), strict=True))
