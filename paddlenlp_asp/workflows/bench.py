"""`bench`: how fast ONNX files run on this machine, and whether 2:4 pays here. It needs no Paddle."""

import json as json_module
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from ..errors import ASPError, printable, tell_once
from ..files import user_path
from ..formats.onnx_runtime import require_packages
from ..formats.onnx_weights import onnx_file
from ..formats.timing import TENSORRT, Timing, time_files
from ..models.source import Name
from ..pruning.report import table
from .common import Result, workflow

_AMPERE = 8.0
_LEAST_GAIN = 1.05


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
        The `rows`, each with its `file`, `provider`, `batch_size`, `sparsity`, median `milliseconds` and
        their `quartiles`, and the `verdict` in one sentence.
    """
    paths = list(dict.fromkeys(map(_graph_in, [files] if isinstance(files, (str, os.PathLike)) else files)))
    if not (paths and batch_sizes):
        raise ASPError("Give at least one file and one batch size.")
    require_packages("onnx", "onnxruntime")
    try:
        timings, failures = time_files(paths, sorted(set(batch_sizes)), max_seq_length)
    except ASPError as error:
        hint = " The model may take fewer tokens: lower --max_seq_length." if "Gather" in str(error) else ""
        raise ASPError(f"{error}{hint}") from None
    for failure in failures:
        tell_once(failure)
    rows, verdict = list(map(asdict, timings)), printable(verdict_of(timings, bool(failures)))
    if json:
        tell_once(verdict)
    text = json_module.dumps(rows) if json else f"{_table_of(timings, max_seq_length)}\n\n{verdict}"
    return Result(text, rows=rows, verdict=verdict)


def verdict_of(timings: list[Timing], has_failed: bool) -> str:
    name, capability = _gpu()
    if name and capability < _AMPERE:
        return f"2:4 cannot pay here, because the {name} is older than Ampere and has no sparse tensor cores."
    if timings[0].provider != TENSORRT:
        if not (name or has_failed):
            return "2:4 cannot pay here, because this is a CPU, and only NVIDIA's GPUs have sparse kernels."
        state = (
            "could not run these files" if has_failed else "is missing: install onnxruntime-gpu and TensorRT"
        )
        return f"2:4 cannot pay here, because it needs onnxruntime's TensorRT provider, which {state}."
    by_file = [
        _paying([one for one in timings if one.file == file])
        for file in dict.fromkeys(one.file for one in timings)
    ]
    if not any(by_file):
        return (
            f"2:4 does not pay here at a batch size of {timings[-1].batch_size}: try larger batches, "
            "with a sparse file in float16, or in INT8 for --target tensorrt."
        )
    paying = max(by_file, key=len)
    (first, _), (last, gain) = paying[0], paying[-1]
    return (
        f"2:4 pays here from a batch size of {first.batch_size}, and at {last.batch_size} it makes "
        f"{last.file} {gain:.2f} times as fast."
    )


def _paying(timings: list[Timing]) -> list[tuple[Timing, float]]:
    """Return one file's sparse timings with their gains, from the size on which all gain more than noise."""
    paying: list[tuple[Timing, float]] = []
    for dense, sparse in zip(timings[::2], timings[1::2], strict=True):
        gain = dense.milliseconds / sparse.milliseconds
        paying = (
            [*paying, (sparse, gain)]
            if gain >= _LEAST_GAIN and sparse.quartiles[1] < dense.quartiles[0]
            else []
        )
    return paying


def _gpu() -> tuple[str, float]:
    """Return the name and the compute capability of the first GPU in use, or no name if there is none."""
    if not shutil.which("nvidia-smi"):
        return "", 0
    device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    query = ["nvidia-smi", f"--id={device}", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    found = re.fullmatch(r"(.+), ([\d.]+)\s*", subprocess.run(query, capture_output=True, text=True).stdout)
    return (found[1], float(found[2])) if found else ("", 0)


def _graph_in(name: Name) -> Path:
    if not (path := onnx_file(user_path(name))):
        raise ASPError(
            f"{name} is not an ONNX file, or the folder of one. `export --format onnx` writes one."
        )
    return path


def _table_of(timings: list[Timing], length: int) -> str:
    rows = [("batch", "file", "median, ms", "quartiles, ms", "texts a second")]
    for one in timings:
        file = printable(one.file) + {None: "", True: ", sparsity on", False: ", sparsity off"}[one.sparsity]
        spread = "{:,.2f} to {:,.2f}".format(*one.quartiles)
        rate = f"{1000 * one.batch_size / one.milliseconds:,.1f}"
        rows.append((str(one.batch_size), file, f"{one.milliseconds:,.2f}", spread, rate))
    return f"On {timings[0].provider}, with {length} tokens a text:\n{table(rows)}"
