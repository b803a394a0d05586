"""`bench`: how fast ONNX files run on this machine, and whether 2:4 pays here. It needs no Paddle."""

import json as json_module
import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from ..errors import ASPError, printable, tell_once
from ..files import user_path
from ..formats.onnx_runtime import require_packages
from ..formats.onnx_weights import onnx_file
from ..formats.timing import INSTALL, TENSORRT, Timing, time_files
from ..models.source import Name
from ..pruning.report import table
from .common import Result, workflow

# The compute capability of the first GPUs with sparse tensor cores.
_AMPERE = 8.0
_LEAST_GAIN = 1.05
_SPARSITY_NOTES = {None: "", True: ", sparsity on", False: ", sparsity off"}


@workflow
def bench(
    files: Name | Sequence[Name],
    *,
    batch_sizes: Sequence[int] = (1, 8, 32),
    max_seq_length: int = 128,
    json: bool = False,
) -> Result:
    """Time ONNX files side by side, and say from which batch size 2:4 pays on this hardware.

    Args:
        files: ONNX files, or the folders of exports.
        batch_sizes: The numbers of texts in a batch. Default: 1 8 32.
        max_seq_length: The tokens in each text. Default: 128.
        json: Print the rows as one JSON list.

    Returns:
        The `rows`, each with its `file`, `provider`, `batch_size`, `tokens`, `sparsity`, median
        `milliseconds` and their `quartiles`, and the `verdict` in one sentence.
    """
    if isinstance(files, (str, os.PathLike)):
        files = [files]
    paths = list(dict.fromkeys(map(_graph_in, files)))
    if not (paths and batch_sizes):
        raise ASPError("Give at least one file and one batch size.")
    require_packages("onnxruntime")
    try:
        timings, failures = time_files(paths, sorted(set(batch_sizes)), max_seq_length)
    except ASPError as error:
        if "Gather" not in str(error):
            raise
        raise ASPError(f"{error} The model may take fewer tokens: lower --max_seq_length.") from None
    for failure in failures:
        tell_once(failure)
    rows = list(map(asdict, timings))
    verdict = printable(verdict_of(timings, failures))
    if json:
        tell_once(verdict)
        text = json_module.dumps(rows)
    else:
        title = f"On {timings[0].provider}, with {max_seq_length} tokens a text:"
        text = f"{title}\n{_table_of(timings, max_seq_length)}\n\n{verdict}"
    return Result(text, rows=rows, verdict=verdict)


def verdict_of(timings: list[Timing], failures: list[str]) -> str:
    """Say whether 2:4 pays on this hardware. `failures` tell why a better provider has not run."""
    gpu, capability = _first_gpu()
    if gpu and capability < _AMPERE:
        return f"2:4 cannot pay here, because the {gpu} is older than Ampere and has no sparse tensor cores."
    if timings[0].provider != TENSORRT:
        need = "2:4 cannot pay here, because it needs onnxruntime's TensorRT provider"
        if failures:
            return f"{need}. {failures[0]}"
        if gpu:
            return f"{need}, which is missing. {INSTALL}"
        return "2:4 cannot pay here, because this is a CPU, and only NVIDIA's GPUs have sparse kernels."
    paying = _paying_timings(timings)
    if not paying:
        return (
            f"2:4 does not pay here at a batch size of {timings[-1].batch_size}: try larger batches, "
            "with a sparse file in float16, or in INT8 for --target tensorrt."
        )
    first, _ = paying[0]
    last, gain = paying[-1]
    return (
        f"2:4 pays here from a batch size of {first.batch_size}, and at {last.batch_size} it makes "
        f"{last.file} {gain:.2f} times as fast."
    )


def _paying_timings(timings: list[Timing]) -> list[tuple[Timing, float]]:
    """Return the best file's sparse timings and gains, from the size on which all gain more than noise."""
    by_file = defaultdict(list)
    # TensorRT times each file twice: without its sparse kernels, and with them.
    for dense, sparse in zip(timings[::2], timings[1::2], strict=True):
        gain = dense.milliseconds / sparse.milliseconds
        if gain >= _LEAST_GAIN and sparse.quartiles[1] < dense.quartiles[0]:
            by_file[sparse.file].append((sparse, gain))
        else:
            by_file[sparse.file] = []
    return max(by_file.values(), key=len)


def _first_gpu() -> tuple[str, float]:
    """Return the name and the compute capability of the first GPU in use, or no name if there is none."""
    if shutil.which("nvidia-smi"):
        device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        query = ["nvidia-smi", f"--id={device}", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True).stdout
        found = re.fullmatch(r"(.+), ([\d.]+)\s*", answer)
        if found:
            return found[1], float(found[2])
    return "", 0


def _graph_in(name: Name) -> Path:
    path = onnx_file(user_path(name))
    if not path:
        raise ASPError(
            f"{name} is not an ONNX file, or the folder of one. `export --format onnx` writes one."
        )
    return path


def _table_of(timings: list[Timing], length: int) -> str:
    rows = [("batch", "file", "median, ms", "quartiles, ms", "texts a second")]
    for timing in timings:
        file = printable(timing.file) + _SPARSITY_NOTES[timing.sparsity]
        if timing.tokens != length:
            file += f", fixed at {timing.tokens} tokens"
        spread = "{:,.2f} to {:,.2f}".format(*timing.quartiles)
        rate = f"{1000 * timing.batch_size / timing.milliseconds:,.1f}"
        rows.append((str(timing.batch_size), file, f"{timing.milliseconds:,.2f}", spread, rate))
    return table(rows)
