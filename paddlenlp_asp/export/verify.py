"""Checking saved weights one at a time, without Paddle and without building the model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np

from ..checkpoint.weights import open_weights
from ..config import ASPConfig
from ..errors import ASPError, first_few
from ..files import read_optional_json
from ..masks import Pattern
from ..masks.arrays import widen
from ..masks.weights import count_nonzero, first_bad_group, has_pattern, is_finite
from ..metadata import folder_metadata, with_defaults_from
from ..pruning.names import check_globs, dense_by_name, first_match

# cuSPARSELt's rule for half precision. PyTorch's CUTLASS kernels ask for 32 outputs and 64 inputs.
KERNEL_MULTIPLE = 16
_EMBEDDING = re.compile(
    r"(embeddings?|embed_\w+|\w*_emb|emb|embed|wte|wpe|shared|relative_attention_bias)\.weight$"
)
# GPT-2's Conv1D layers, which are [in, out] in PyTorch too.
_CONV1D = re.compile(r"\.(c_attn|c_fc|c_proj|q_attn)\.weight$")
_PATCH = (32, 64)
_NOT_FINITE = "has NaN or infinite values."
# More weights than these beside the backbone are another part of the model, such as a decoder.
_MOST_HEAD_WEIGHTS = 4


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
class Verdict:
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


def verify(path: Path, given: dict[str, Any], layout: str | None = None) -> Verdict:
    """Check a folder or a weights file. Settings that are not `given` come from its metadata."""
    saved = open_weights(path)
    folder = path if path.is_dir() else path.parent
    config = read_optional_json(folder / "config.json")
    metadata = folder_metadata(folder)
    settings = ASPConfig.parse(**with_defaults_from(metadata, given))
    names = sorted(saved.tensors, key=_in_layer_order)
    check_globs(names, ASPConfig.parse(**given))
    from_torch = "transformers_version" in config if saved.from_torch is None else saved.from_torch
    layout = layout or ("hf" if from_torch else "paddle")
    backbone = _backbone(names) if config else ""

    weights: list[WeightCheck] = []
    patches: dict[bool, tuple[str, np.ndarray]] = {}
    for name in names:
        array = saved.tensors[name]()
        if array.ndim >= 2 and array.size:
            # The metadata's axes are for Paddle's layout. A weight that it omits is judged by its name.
            recorded = metadata.of_weight(name) if metadata and layout == "paddle" else None
            axis = recorded if isinstance(recorded, int) else _guess_axis(name, array.shape, layout, config)
            skipped = _why_skipped(name, backbone, settings, recorded)
            skipped = skipped or settings.pattern.shape_problem(array.shape, axis)
            weights.append(check := _check(name, array, axis, settings.pattern, skipped))
            if not skipped and check.failed not in patches:
                patches[check.failed] = name, _corner(array, axis)
        elif array.size and not is_finite(array):
            dtype = array.dtype.name
            weights.append(WeightCheck(name, array.shape, dtype, 1.0, False, False, "no matrix", _NOT_FINITE))
        # Free it, so that two tensors are never in memory at once.
        del array
    if not patches:
        reasons = first_few(f"{weight.name} ({weight.skipped})" for weight in weights)
        raise ASPError(f"{path} has no weight to check" + (f": skipped {reasons}." if reasons else "."))
    latent = metadata is not None and metadata.latent
    return Verdict(settings.pattern, layout, weights, latent, patches[max(patches)])


def _check(name: str, array: np.ndarray, axis: int, pattern: Pattern, skipped: str | None) -> WeightCheck:
    holds = has_pattern(array, pattern, axis)
    problem = next(_problems(array, axis, pattern, holds or bool(skipped)), None)
    suits = not any(size % KERNEL_MULTIPLE for size in array.shape[:2])
    density = int(count_nonzero(array)) / array.size
    return WeightCheck(name, array.shape, array.dtype.name, density, holds, suits, skipped, problem)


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


def _why_skipped(name: str, backbone: str, settings: ASPConfig, recorded: int | str | None) -> str | None:
    """Return why `prune_model` left a weight dense: by the globs, by its metadata, or else by the name."""
    if glob := first_match(settings.exclude, [name]):
        return f"excluded by {glob}"
    if first_match(settings.include, [name]) or isinstance(recorded, int):
        return None
    # The user may have given other globs than the one that excluded it.
    if recorded and not recorded.startswith("excluded"):
        return recorded
    if _EMBEDDING.search(name):
        return "embedding"
    if reason := dense_by_name(name) or (None if name.startswith(backbone) else "task head"):
        return reason
    # A static graph's weights are named as in linear_0.w_0.
    return None if re.search(r"(^|\.)(weight|w_\d+)$", name) else "not a Linear or convolution weight"


def _backbone(names: list[str]) -> str:
    """Return the prefix of a task model's embedding and of most of its weights, or "" if it has none."""
    prefix = mode([name.partition(".")[0] + "." for name in names] or [""])
    outside = [name for name in names if not name.startswith(prefix) and name.endswith(".weight")]
    embedded = any(map(_EMBEDDING.search, names)) and not any(map(_EMBEDDING.search, outside))
    return prefix if embedded and len(outside) <= _MOST_HEAD_WEIGHTS else ""


def _guess_axis(name: str, shape: tuple[int, ...], layout: str, config: dict[str, Any]) -> int:
    if len(shape) > 2 or _EMBEDDING.search(name):
        return 1
    if layout == "hf":
        return int(not (_CONV1D.search(name) and config.get("model_type", "gpt2") in ("gpt2", "openai-gpt")))
    # A head that is, or could be, tied to the embedding is stored like it.
    return int(dense_by_name(name) is not None and shape[0] == config.get("vocab_size") != shape[1])


def _corner(array: np.ndarray, axis: int) -> np.ndarray:
    matrix = array[(..., *[0] * (array.ndim - 2))]
    return widen((matrix.T if axis else matrix)[: _PATCH[0], : _PATCH[1]]) != 0


def _in_layer_order(name: str) -> list[Any]:
    """Return a sort key by which layer 2 comes before layer 10."""
    return [(len(part), part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]
