"""Timing several models side by side, and ONNX files on the best provider that really runs them."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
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
# No family pads with it.
_ANY_TOKEN = 5
_WARM_UPS = 2
_FEWEST_TURNS = 5
_MOST_TURNS = 200
_SECONDS_FOR_EACH = 1.0
_Key = TypeVar("_Key")


@dataclass(frozen=True)
class Timing:
    """The time that one file takes for one batch.

    Attributes:
        sparsity: Whether TensorRT was allowed its sparse kernels. None for the providers that have none.
        milliseconds: The median.
    """

    file: str
    provider: str
    batch_size: int
    sparsity: bool | None
    milliseconds: float
    quartiles: tuple[float, float]


def time_files(
    files: Sequence[Path], batch_sizes: Sequence[int], length: int
) -> tuple[list[Timing], list[str]]:
    """Return the timings, all from one provider, and why each better one that is listed has failed."""
    import onnxruntime

    failures: list[str] = []
    for provider in (TENSORRT, CUDA):
        if provider in onnxruntime.get_available_providers():
            try:
                return _time_on(provider, files, batch_sizes, length), failures
            except ASPError as error:
                failures.append(f"{provider} failed: {error}")
    return _time_on(CPU, files, batch_sizes, length), failures


def _time_on(provider: str, files: Sequence[Path], batch_sizes: Sequence[int], length: int) -> list[Timing]:
    sparsities = [False, True] if provider == TENSORRT else [None]
    timings = []
    for size in tqdm(batch_sizes, desc="Timing", unit=" batch sizes"):
        # TensorRT chooses its kernels for one shape, so each size has sessions of its own.
        times = time_in_turns(
            {case: _prepare_run(*case, provider, size, length) for case in product(files, sparsities)}
        )
        for (file, sparsity), (low, median, high) in times.items():
            timings.append(Timing(str(file), provider, size, sparsity, median, (low, high)))
    return timings


def _prepare_run(
    file: Path, sparsity: bool | None, provider: str, size: int, length: int
) -> Callable[[], object]:
    """Return a function that runs one batch. Raise if a profile shows that another provider does the work."""
    options = {} if sparsity is None else _tensorrt_options(file, sparsity)
    with TemporaryDirectory() as scratch, naming_runtime_errors(file):
        session = open_session(
            file, (provider, options), enable_profiling=True, profile_file_prefix=f"{scratch}/profile"
        )
        session.disable_fallback()
        feed = {entry.name: _input_for(entry, size, length) for entry in session.get_inputs()}
        run = partial(session.run, None, feed)
        run()
        events = json.loads(Path(session.end_profiling()).read_text())
    providers = {session.get_providers()[0]}
    for event in events:
        details = event.get("args", {})
        if re.search("MatMul|Gemm|Attention", details.get("op_name", "")):
            providers.add(details["provider"])
    providers.discard(provider)
    if providers:
        raise ASPError(f"{' and '.join(sorted(providers))} ran {file} instead")
    return run


def _tensorrt_options(file: Path, sparsity: bool) -> dict[str, bool]:
    """Allow the types that the file has, so that it is timed as it is."""
    import onnx

    types = {tensor.data_type for tensor in onnx.load(file, load_external_data=False).graph.initializer}
    return {
        "trt_sparsity_enable": sparsity,
        "trt_fp16_enable": onnx.TensorProto.FLOAT16 in types,
        "trt_int8_enable": onnx.TensorProto.INT8 in types,
    }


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
        timeit(run, number=_WARM_UPS)
    turns: list[list[float]] = []
    deadline = perf_counter() + _SECONDS_FOR_EACH * len(runs)
    while len(turns) < _FEWEST_TURNS or (len(turns) < _MOST_TURNS and perf_counter() < deadline):
        turns.append([1000 * timeit(run, number=1) for run in runs.values()])
    return dict(zip(runs, np.percentile(turns, [25, 50, 75], 0).T.tolist(), strict=True))
