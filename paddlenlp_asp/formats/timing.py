"""Timing several models side by side, and ONNX files on the best provider that really runs them."""

import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from ..errors import ASPError
from .onnx_runtime import CPU, naming_runtime_errors, open_session

TENSORRT, CUDA = "TensorrtExecutionProvider", "CUDAExecutionProvider"
# No family pads with it.
_ANY_TOKEN = 5
_Key = TypeVar("_Key")
_WARM_UPS, _FEWEST_TURNS, _MOST_TURNS, _SECONDS = 2, 5, 200, 1.0


@dataclass(frozen=True)
class Timing:
    file: str
    provider: str
    batch_size: int
    sparsity: bool | None
    """Whether TensorRT was allowed its sparse kernels. No other provider has any."""
    milliseconds: float
    quartiles: tuple[float, float]


class _FellBack(Exception):
    """A provider that onnxruntime lists has not done the work."""


def time_files(
    files: Sequence[Path], batch_sizes: Sequence[int], length: int
) -> tuple[list[Timing], list[str]]:
    """Return the timings, all from one provider, and why each better one that is listed has failed."""
    import onnxruntime

    failures: list[str] = []
    for provider in (name for name in (TENSORRT, CUDA) if name in onnxruntime.get_available_providers()):
        try:
            return _time_on(provider, files, batch_sizes, length), failures
        except (_FellBack, ASPError) as error:
            failures.append(f"{provider} failed: {error}")
    return _time_on(CPU, files, batch_sizes, length), failures


def _time_on(provider: str, files: Sequence[Path], batch_sizes: Sequence[int], length: int) -> list[Timing]:
    timings, cases = [], list(product(files, (False, True) if provider == TENSORRT else (None,)))
    for size in tqdm(batch_sizes, desc="Timing", unit=" batch sizes"):
        # TensorRT chooses its kernels for one shape, so each size has sessions of its own.
        times = time_in_turns({case: _prepared(*case, provider, size, length) for case in cases})
        timings += [
            Timing(str(file), provider, size, sparsity, median, (low, high))
            for (file, sparsity), (low, median, high) in times.items()
        ]
    return timings


def _prepared(
    file: Path, sparsity: bool | None, provider: str, size: int, length: int
) -> Callable[[], object]:
    """Return a function that runs one batch, after checking which provider does the work."""
    options = _tensorrt_options(file, bool(sparsity)) if provider == TENSORRT else {}
    with TemporaryDirectory() as scratch, naming_runtime_errors(file):
        profiling = {"enable_profiling": True, "profile_file_prefix": f"{scratch}/profile"}
        session = open_session(file, (provider, options), **profiling)
        session.disable_fallback()
        feed = {given.name: _input_for(given, size, length) for given in session.get_inputs()}
        session.run(None, feed)
        events = [event.get("args", {}) for event in json.loads(Path(session.end_profiling()).read_text())]
    used = {
        event["provider"] for event in events if re.search("MatMul|Gemm|Attention", event.get("op_name", ""))
    }
    if others := (used | set(session.get_providers()[:1])) - {provider}:
        raise _FellBack(f"{' and '.join(sorted(others))} ran {file} instead")
    return partial(session.run, None, feed)


def _tensorrt_options(file: Path, sparsity: bool) -> dict[str, bool]:
    """Allow the types that the file has, so that it is timed as it is."""
    import onnx

    types = {tensor.data_type for tensor in onnx.load(file, load_external_data=False).graph.initializer}
    return {
        "trt_sparsity_enable": sparsity,
        "trt_fp16_enable": onnx.TensorProto.FLOAT16 in types,
        "trt_int8_enable": onnx.TensorProto.INT8 in types,
    }


def _input_for(given: Any, size: int, length: int) -> np.ndarray:
    """Make up texts without padding. Their ids do not change the time."""
    sizes = [size, *[1] * (len(given.shape) - 2), length]
    shape = [own if isinstance(own, int) else wanted for own, wanted in zip(given.shape, sizes, strict=False)]
    if shape[:1] != [size]:
        raise ASPError(
            f"The input {given.name} has the fixed shape {given.shape}, so no batch of {size} fits."
        )
    dtype = given.type.removeprefix("tensor(").removesuffix(")")
    value = {"input_ids": _ANY_TOKEN, "attention_mask": 1}.get(given.name, 0)
    return np.full(shape, value, "float32" if dtype == "float" else dtype)


def time_in_turns(runs: Mapping[_Key, Callable[[], object]]) -> dict[_Key, tuple[float, float, float]]:
    """Return the lower quartile, the median and the upper quartile of each one's time, in milliseconds.

    They take turns, so that a slow spell of the machine meets them all.
    """
    for run in [*runs.values()] * _WARM_UPS:
        run()
    turns, end = list[list[float]](), time.perf_counter() + _SECONDS * len(runs)
    while len(turns) < _FEWEST_TURNS or (len(turns) < _MOST_TURNS and time.perf_counter() < end):
        turns.append(list(map(_milliseconds, runs.values())))
    return dict(zip(runs, map(tuple, np.percentile(turns, [25, 50, 75], 0).T.tolist()), strict=True))


def _milliseconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return 1000 * (time.perf_counter() - start)
