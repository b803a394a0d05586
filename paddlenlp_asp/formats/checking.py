"""Checking saved weights one at a time, without Paddle and without building the model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..config import ASPConfig
from ..errors import ASPError, first_few
from ..files import read_optional_json
from ..masks import Pattern
from ..masks.arrays import widen
from ..masks.weights import count_nonzero, first_bad_group, has_pattern, is_finite
from ..metadata import Metadata, folder_metadata, settings_of
from ..pruning.names import check_globs
from ..storage.weights import SavedWeights, in_hf_layout, open_weights
from .accounting import (
    Account,
    Shape,
    account_for,
    account_for_graph,
    can_judge,
    check_all_layers,
    missing_weights,
)
from .onnx_weights import onnx_file, open_onnx

# cuSPARSELt's rule for half precision. PyTorch's CUTLASS kernels ask for 32 outputs and 64 inputs.
KERNEL_MULTIPLE = 16
_PATCH = (32, 64)
_NOT_FINITE = "has NaN or infinite values."
_MISSING = "is missing, although the model records it as pruned."


@dataclass(frozen=True)
class WeightCheck:
    name: str
    shape: tuple[int, ...]
    dtype: str
    density: float
    holds: bool
    """Whether it has the pattern."""
    kernel_sizes: bool
    skipped: str | None
    """Why it need not have the pattern, or None if it must."""
    problem: str | None

    @property
    def failed(self) -> bool:
        return self.problem is not None


@dataclass(frozen=True)
class FileCheck:
    pattern: Pattern
    layout: str
    weights: list[WeightCheck]
    latent: bool
    patch: tuple[str, np.ndarray]
    """A corner of one mask as `[inputs, outputs]`: of the first weight that fails, else of the first."""

    @property
    def checked(self) -> list[WeightCheck]:
        return [weight for weight in self.weights if weight.skipped is None]

    @property
    def failures(self) -> list[WeightCheck]:
        return [weight for weight in self.weights if weight.failed]


def check_saved(path: Path, given: dict[str, Any], layout: str | None = None) -> FileCheck:
    """Check a folder, or a weights or ONNX file. Settings that are not `given` come from its metadata."""
    if graph := onnx_file(path):
        if layout:
            raise ASPError("--layout is not for ONNX files, whose graph says how each weight is used.")
        saved, roles, metadata = open_onnx(graph)
        settings, shapes = _settings_and_shapes(saved, metadata, given)
        accounts = account_for_graph(shapes, settings, metadata, roles)
        return _judge(path, saved, accounts, settings, "onnx", metadata)
    saved = open_weights(path)
    folder = path if path.is_dir() else path.parent
    config = read_optional_json(folder / "config.json")
    metadata = folder_metadata(folder)
    settings, shapes = _settings_and_shapes(saved, metadata, given)
    check_all_layers(path, list(shapes), config)
    layout = layout or ("hf" if in_hf_layout(config, saved.from_torch) else "paddle")
    accounts = account_for(shapes, settings, metadata, config, layout == "hf")
    return _judge(path, saved, accounts, settings, layout, metadata)


def _settings_and_shapes(
    saved: SavedWeights, metadata: Metadata | None, given: dict[str, Any]
) -> tuple[ASPConfig, dict[str, Shape]]:
    # Recorded globs are in PaddleNLP's names, and could match other weights among those of transformers.
    no_globs = {"include": None, "exclude": None} if metadata and metadata.hf else {}
    settings = settings_of(metadata, no_globs | given)
    names = sorted(saved.tensors, key=_in_layer_order)
    check_globs(names, ASPConfig.parse(**given))
    return settings, {name: saved.shapes[name] for name in names}


def _judge(
    path: Path,
    saved: SavedWeights,
    accounts: dict[str, Account],
    settings: ASPConfig,
    layout: str,
    metadata: Metadata | None,
) -> FileCheck:
    weights: list[WeightCheck] = []
    patches: dict[bool, tuple[str, np.ndarray]] = {}
    for name in sorted(saved.tensors, key=_in_layer_order):
        array = saved.tensors[name]()
        if account := accounts.get(name):
            weights.append(check := _check(name, array, account, settings.pattern))
            if not account.skipped and check.failed not in patches:
                patches[check.failed] = name, _corner(*_with_reduction_axis_early(array, account.axis))
        elif array.size and not is_finite(array):
            dtype = array.dtype.name
            weights.append(WeightCheck(name, array.shape, dtype, 1.0, False, False, "no matrix", _NOT_FINITE))
        # Free it, so that two tensors are never in memory at once.
        del array
    if not patches:
        reasons = first_few(f"{weight.name} ({weight.skipped})" for weight in weights)
        raise ASPError(f"{path} has no weight to check" + (f": skipped {reasons}." if reasons else "."))
    for name in missing_weights(list(saved.shapes), accounts, metadata, layout == "hf") if metadata else ():
        weights.append(WeightCheck(name, (0,), "missing", 0.0, False, True, None, _MISSING))
    return FileCheck(
        settings.pattern, layout, weights, bool(metadata and metadata.latent), patches[max(patches)]
    )


def _check(name: str, saved: np.ndarray, account: Account, pattern: Pattern) -> WeightCheck:
    array, axis = _with_reduction_axis_early(saved, account.axis)
    holds = has_pattern(array, pattern, axis)
    density = int(count_nonzero(array)) / array.size
    if account.doubt and not (holds and can_judge(name, saved.shape)):
        problem: str | None = (
            f"would be skipped ({account.doubt}), but is too large for that. If it is meant to be dense, "
            "give --exclude; to have it checked, give --include."
        )
    elif not density and not account.skipped:
        problem = "is all zeros. If that is meant, give --exclude."
    else:
        problem = next(_problems(array, axis, pattern, holds or bool(account.skipped)), None)
    suits = not any(size % KERNEL_MULTIPLE for size in array.shape[:2])
    return WeightCheck(name, saved.shape, array.dtype.name, density, holds, suits, account.skipped, problem)


def _with_reduction_axis_early(array: np.ndarray, axis: int) -> tuple[np.ndarray, int]:
    """Make one `[out, in]` matrix of a stack of them, because the masks know only the axes 0 and 1."""
    if array.ndim == 1:
        return array[:, None], 0
    return (array.reshape(-1, array.shape[-1]), 1) if axis > 1 else (array, axis)


def _problems(array: np.ndarray, axis: int, pattern: Pattern, holds: bool) -> Iterator[str]:
    if not holds:
        index = first_bad_group(array, pattern, axis)
        place = ", ".join(f"{at.start}:{at.stop}" if isinstance(at, slice) else str(at) for at in index)
        values = ", ".join(f"{value:.4g}" for value in widen(array[index]))
        hint = ""
        if not pattern.transposable and has_pattern(array, pattern, 1 - axis):
            hint = f" It is {pattern} along the outputs instead, which sparse kernels cannot use."
        yield f"[{place}] has {np.count_nonzero(widen(array[index]))} non-zero values: {values}.{hint}"
    if not is_finite(array):
        yield _NOT_FINITE


def _corner(array: np.ndarray, axis: int) -> np.ndarray:
    matrix = array[(..., *[0] * (array.ndim - 2))]
    return widen((matrix.T if axis else matrix)[: _PATCH[0], : _PATCH[1]]) != 0


def _in_layer_order(name: str) -> list[Any]:
    """Return a sort key by which layer 2 comes before layer 10."""
    return [(len(part), part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]
