"""`verify`: whether a saved model has the pattern. It needs no Paddle."""

import math
from dataclasses import asdict
from typing import Literal

from ..errors import ASPError, first_few, printable
from ..files import user_path
from ..formats.checking import KERNEL_MULTIPLE, FileCheck, WeightCheck, check_saved
from ..masks.pattern import Pattern
from ..models.source import Name, find_folder
from ..pruning.report import table
from .common import Result, workflow
from .options import Words, explicit_settings, picture_path

_HEADER = ("weight", "shape", "dtype", "density", "pattern", "kernel sizes", "status")


@workflow
def verify(
    model: Name,
    *,
    pattern: str | None = None,
    mask_algo: str | None = None,
    include: Words | None = None,
    exclude: Words | None = None,
    layout: Literal["paddle", "hf"] | None = None,
    json: bool = False,
    plot: Name | None = None,
) -> Result:
    """Check that a saved model has the pattern. The command exits with status 1 if it does not.

    Args:
        model: A folder, a weights or ONNX file, or a Hugging Face name.
        pattern: N weights kept of every M. Default: the model's own, or else 2:4.
        mask_algo: mask_1d, or for transposable masks mask_2d_greedy or mask_2d_best.
        include: Globs of weights to prune besides the default ones. Default: the model's own.
        exclude: Globs of weights to leave dense. Default: the model's own.
        layout: Whose layout the Linear weights have. Default: detected.
        json: Print the result as one JSON object.
        plot: A .png, .svg or .pdf file in which to draw the layers and a mask.

    Returns:
        Whether the model is `ok`, the `first_problem` if not, and a row for each of its `weights`.
    """
    path = user_path(model)
    picture = picture_path(plot)
    if path.suffix == ".onnx" and not path.exists():
        raise ASPError(f"No such file: {str(model)!r}")
    settings = explicit_settings(pattern=pattern, mask_algo=mask_algo, include=include, exclude=exclude)
    if not path.is_file():
        path = find_folder(model, paddle_hub=False) or path
    check = check_saved(path, settings, layout)
    if picture:
        from .plots import draw_check

        draw_check(check, picture)

    failures = check.failures
    first_problem = f"{failures[0].name} {failures[0].problem}" if failures else None
    share = _size(check.checked) / _size(check.weights)
    rows = [_row(weight, check.pattern) for weight in check.weights]
    lines = [table([_HEADER, *rows]), "", *_remarks(check), *_conclusion(check, share, first_problem)]
    return Result(
        "\n".join(lines),
        json,
        ok=not failures,
        pattern=str(check.pattern),
        mask_algo=check.pattern.algo,
        layout=check.layout,
        checked=len(check.checked),
        checked_share=share,
        skipped=len(check.weights) - len(check.checked),
        failed=len(failures),
        first_problem=first_problem,
        weights=list(map(asdict, check.weights)),
    )


def _size(weights: list[WeightCheck]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def _row(weight: WeightCheck, pattern: Pattern) -> tuple[str, ...]:
    """Return a weight's cells, in the order of `_HEADER`."""
    if weight.holds:
        found = str(pattern)
    elif weight.density > 0.99:
        found = "dense"
    else:
        found = f"not {pattern}"
    if weight.problem:
        status = "FAILED"
    elif weight.skipped:
        status = f"skipped: {weight.skipped}"
    else:
        status = "ok"
    shape = "x".join(map(str, weight.shape))
    fits_kernels = "yes" if weight.kernel_sizes else "no"
    cells = (weight.name, shape, weight.dtype, f"{weight.density:.3f}", found, fits_kernels, status)
    return tuple(map(printable, cells))


def _remarks(check: FileCheck) -> list[str]:
    """Return what the user should know, although it fails nothing."""
    pattern = check.pattern
    unfit = [weight.name for weight in check.checked if not weight.kernel_sizes]
    indivisible = [weight.name for weight in check.weights if "not a multiple" in str(weight.skipped)]
    factors = [weight.name for weight in check.weights if "lora_" in weight.name]
    names_by_remark = {
        f"Sparse kernels cannot take a size that is no multiple of {KERNEL_MULTIPLE}": unfit,
        f"Left dense, because {pattern.m} does not divide their size": indivisible,
        "LoRA factors, which `export --adapter` merges and this does not check": factors,
    }
    remarks = [
        printable(f"{what}: {first_few(names, 1)}.") for what, names in names_by_remark.items() if names
    ]
    if (pattern.n, pattern.m) != (2, 4):
        remarks.append("Sparse tensor cores take 2:4 weights.")
    if check.latent:
        remarks.append(
            "These are latent weights of an unfinished sr_ste run: prune --method magnitude ends it."
        )
    return remarks


def _conclusion(check: FileCheck, share: float, first_problem: str | None) -> list[str]:
    """Return the last lines. `share` is that of the checked weights in all values."""
    count = len(check.checked)
    scope = f"They hold {share:.0%} of the matrices' values, in the {check.layout} layout."
    if first_problem is None:
        return [f"OK: all {count} checked weights are {check.pattern}. {scope}"]
    failed = sum(bool(weight.problem) for weight in check.checked)
    if not failed:
        # A weight that needs no pattern has another fault.
        return [f"FAILED: {printable(first_problem)}"]
    return [
        f"FAILED: {failed} of {count} checked weights fail {check.pattern}. {scope}",
        f"First: {printable(first_problem)}",
    ]
