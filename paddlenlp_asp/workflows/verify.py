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
    path, picture = user_path(model), picture_path(plot)
    if path.suffix == ".onnx" and not path.exists():
        raise ASPError(f"No such file: {str(model)!r}")
    found = path if path.is_file() else find_folder(model, paddle_hub=False)
    verdict = check_saved(
        found or path,
        explicit_settings(pattern=pattern, mask_algo=mask_algo, include=include, exclude=exclude),
        layout,
    )
    if picture:
        from .plots import draw

        draw(verdict, picture)
    checked, failures = verdict.checked, verdict.failures
    sizes = [sum(math.prod(weight.shape) for weight in weights) for weights in (checked, verdict.weights)]
    return Result(
        _as_text(verdict, sizes[0] / sizes[1]),
        json,
        ok=not failures,
        pattern=str(verdict.pattern),
        mask_algo=verdict.pattern.algo,
        layout=verdict.layout,
        checked=len(checked),
        checked_share=sizes[0] / sizes[1],
        skipped=len(verdict.weights) - len(checked),
        failed=len(failures),
        first_problem=f"{failures[0].name} {failures[0].problem}" if failures else None,
        weights=list(map(asdict, verdict.weights)),
    )


def _as_text(verdict: FileCheck, share: float) -> str:
    pattern, checked, failures = verdict.pattern, verdict.checked, verdict.failures
    header = ("weight", "shape", "dtype", "density", "pattern", "kernel sizes", "status")
    lines = [table([header, *(_row(weight, pattern) for weight in verdict.weights)]), "", *_remarks(verdict)]
    scope = f"They hold {share:.0%} of the matrices' values, in the {verdict.layout} layout."
    if not failures:
        return "\n".join([*lines, f"OK: all {len(checked)} checked weights are {pattern}. {scope}"])
    if failed := sum(weight.failed for weight in checked):
        lines.append(f"FAILED: {failed} of {len(checked)} checked weights fail {pattern}. {scope}")
    lines.append(printable(f"{'First' if failed else 'FAILED'}: {failures[0].name} {failures[0].problem}"))
    return "\n".join(lines)


def _row(weight: WeightCheck, pattern: Pattern) -> tuple[str, ...]:
    shape, sizes = "x".join(map(str, weight.shape)), "yes" if weight.kernel_sizes else "no"
    found = str(pattern) if weight.holds else "dense" if weight.density > 0.99 else f"not {pattern}"
    status = "FAILED" if weight.failed else f"skipped: {weight.skipped}" if weight.skipped else "ok"
    cells = weight.name, shape, weight.dtype, f"{weight.density:.3f}", found, sizes, status
    return tuple(map(printable, cells))


def _remarks(verdict: FileCheck) -> list[str]:
    checked, weights, pattern = verdict.checked, verdict.weights, verdict.pattern
    unfit = [weight.name for weight in checked if not weight.kernel_sizes]
    indivisible = [weight.name for weight in weights if "not a multiple" in (weight.skipped or "")]
    factors = [weight.name for weight in weights if "lora_" in weight.name]
    named = {
        f"Sparse kernels cannot take a size that is no multiple of {KERNEL_MULTIPLE}": unfit,
        f"Left dense, because {pattern.m} does not divide their size": indivisible,
        "LoRA factors, which `export --adapter` merges and this does not check": factors,
    }
    remarks = [printable(f"{what}: {first_few(names, 1)}.") for what, names in named.items() if names]
    if (pattern.n, pattern.m) != (2, 4):
        remarks.append("Sparse tensor cores take 2:4 weights.")
    if verdict.latent:
        remarks.append(
            "These are latent weights of an unfinished sr_ste run: prune --method magnitude ends it."
        )
    return remarks
