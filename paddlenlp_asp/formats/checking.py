"""Checking saved weights one at a time, without Paddle and without building the model."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..config import ASPConfig
from ..errors import ASPError, first_few
from ..files import Json, read_optional_json
from ..masks import Pattern
from ..masks.arrays import widen
from ..masks.weights import count_nonzero, first_bad_group, has_pattern, is_finite
from ..metadata import folder_metadata, settings_of
from ..pruning.names import check_globs
from ..storage.weights import in_hf_layout, open_weights
from .accounting import Account, Role, Shape, account_for, check_all_layers, has_known_layout, missing_weights
from .onnx_weights import onnx_file, open_onnx

# cuSPARSELt's rule for half precision. PyTorch's CUTLASS kernels ask for 32 outputs and 64 inputs.
KERNEL_MULTIPLE = 16
_NOT_FINITE = "has NaN or infinite values."


@dataclass(frozen=True)
class WeightCheck:
    """What was found in one tensor.

    Attributes:
        density: The share of its values that are not zero.
        holds: Whether it has the pattern.
        kernel_sizes: Whether sparse kernels take its sizes.
        skipped: Why it need not have the pattern, or None if it must.
        problem: Why it fails, as the rest of a sentence that starts with its name.
    """

    name: str
    shape: Shape
    dtype: str
    density: float
    holds: bool = False
    kernel_sizes: bool = False
    skipped: str | None = None
    problem: str | None = None


@dataclass(frozen=True)
class FileCheck:
    """What was found in a saved model.

    Attributes:
        layout: "paddle", "hf" or "onnx".
        latent: Whether these are the dense weights of an unfinished recipe.
        patch: The name of the first weight that fails, or else of the first that was checked, and a corner
            of its mask as `[inputs, outputs]`.
    """

    pattern: Pattern
    layout: str
    weights: list[WeightCheck]
    latent: bool
    patch: tuple[str, np.ndarray]

    @property
    def checked(self) -> list[WeightCheck]:
        return [weight for weight in self.weights if not weight.skipped]

    @property
    def failures(self) -> list[WeightCheck]:
        return [weight for weight in self.weights if weight.problem]


def check_saved(path: Path, overrides: Json, layout: str | None = None) -> FileCheck:
    """Check that a saved model has its pattern.

    Args:
        path: A model's folder, a weights file or an ONNX file.
        overrides: Settings of `ASPConfig` that replace the recorded ones.
        layout: "paddle" or "hf", for files that do not say whether a Linear weight is `[in, out]`.
    """
    config: Json = {}
    roles: dict[str, Role] = {}
    graph = onnx_file(path)
    if graph:
        if layout:
            raise ASPError("--layout is not for ONNX files, whose graph says how each weight is used.")
        layout = "onnx"
        saved, roles, metadata = open_onnx(graph)
    else:
        saved = open_weights(path)
        folder = path if path.is_dir() else path.parent
        config = read_optional_json(folder / "config.json")
        metadata = folder_metadata(folder)
        check_all_layers(path, saved.shapes, config)
        if not layout:
            layout = "hf" if in_hf_layout(config, saved.from_torch) else "paddle"

    shapes = {name: saved.shapes[name] for name in sorted(saved.shapes, key=_layer_order)}
    check_globs(list(shapes), ASPConfig.parse(**overrides))
    if metadata and metadata.hf:
        # Recorded globs are in PaddleNLP's names, and could match other weights among those of transformers.
        overrides = {"include": None, "exclude": None} | overrides
    settings = settings_of(metadata, overrides)
    accounts = account_for(shapes, settings, metadata, layout, config, roles)

    weights = []
    for name in shapes:
        # No variable keeps the tensor, so that two are never in memory at once.
        weight = _check_tensor(name, saved.tensors[name](), accounts.get(name), settings.pattern)
        if weight:
            weights.append(weight)
    checked = [weight for weight in weights if not weight.skipped]
    if not checked:
        reasons = first_few(f"{weight.name} ({weight.skipped})" for weight in weights)
        raise ASPError(f"{path} has no weight to check. Skipped: {reasons or 'none'}.")
    shown = next((weight for weight in checked if weight.problem), checked[0]).name
    corner = _mask_corner(saved.tensors[shown](), accounts[shown].axis)

    if metadata:
        for name in missing_weights(shapes, accounts, metadata, layout == "hf"):
            problem = "is missing, although the model records it as pruned."
            weights.append(WeightCheck(name, (0,), "missing", 0.0, kernel_sizes=True, problem=problem))
    return FileCheck(settings.pattern, layout, weights, bool(metadata and metadata.latent), (shown, corner))


def _check_tensor(
    name: str, array: np.ndarray, account: Account | None, pattern: Pattern
) -> WeightCheck | None:
    """Check one tensor. One without an account, such as a bias, is reported only if it is not finite."""
    if not account:
        if is_finite(array):
            return None
        return WeightCheck(name, array.shape, array.dtype.name, 1.0, skipped="no matrix", problem=_NOT_FINITE)

    matrix = _with_two_axes(array)
    holds = has_pattern(matrix, pattern, account.axis)
    density = int(count_nonzero(array)) / array.size
    problem = None
    if account.doubt and not (holds and has_known_layout(name, array.shape, account.doubt)):
        problem = (
            f"would be skipped ({account.doubt}), but is too large for that. If it is meant to be dense, "
            "give --exclude. If it is the weight of one sparse layer, give --include."
        )
    elif not (density or account.skipped):
        problem = "is all zeros. If that is meant, give --exclude."
    elif not (holds or account.skipped):
        problem = _describe_bad_group(matrix, pattern, account.axis)
    elif not is_finite(array):
        problem = _NOT_FINITE
    suits_kernels = not any(size % KERNEL_MULTIPLE for size in matrix.shape[:2])
    return WeightCheck(
        name, array.shape, array.dtype.name, density, holds, suits_kernels, account.skipped, problem
    )


def _with_two_axes(array: np.ndarray) -> np.ndarray:
    """Make a column of flattened weights."""
    return array[:, None] if array.ndim == 1 else array


def _describe_bad_group(array: np.ndarray, pattern: Pattern, axis: int) -> str:
    """Say where a weight lacks the pattern, and which values it has there."""
    index = first_bad_group(array, pattern, axis)
    group = widen(array[index])
    place = ", ".join(f"{at.start}:{at.stop}" if isinstance(at, slice) else str(at) for at in index)
    values = ", ".join(f"{value:.4g}" for value in group)
    text = f"[{place}] has {np.count_nonzero(group)} non-zero values: {values}."
    if not pattern.transposable and has_pattern(array, pattern, 1 - axis):
        text += f" It is {pattern} along the outputs instead, which sparse kernels cannot use."
    return text


def _mask_corner(array: np.ndarray, axis: int) -> np.ndarray:
    """Return the mask of the first 32 inputs and 64 outputs, at a convolution's first position."""
    matrix = _with_two_axes(array)
    while matrix.ndim > 2:
        matrix = matrix[..., 0]
    return widen(matrix.swapaxes(0, axis)[:32, :64]) != 0


def _layer_order(name: str) -> str:
    """Return a sort key by which layer 2 comes before layer 10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name)
