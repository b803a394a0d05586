"""Check that a saved model has the pattern. Exits 0 if it does, 1 if not, and 2 if it cannot be read."""

import argparse
import json
import math
from dataclasses import asdict

from ..errors import ASPError, first_few, printable
from ..export.verify import KERNEL_MULTIPLE, Verdict, WeightCheck, verify
from ..files import user_path
from ..masks import Pattern
from ..models.source import find_folder
from ..pruning.report import table
from .common import add_pattern, given_pattern, picture_path

EXAMPLE = "recovered --plot layers.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a folder, a weights or ONNX file, or a Hugging Face name"
    )
    add_pattern(parser)
    parser.add_argument("--layout", choices=("paddle", "hf"), help="of Linear weights (default: detected)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--plot", metavar="FILE", help="draw the layers and a mask, as .png, .svg or .pdf")


def run(options: argparse.Namespace) -> int:
    picture = picture_path(options.plot)
    path = user_path(options.model)
    if path.suffix == ".onnx" and not path.exists():
        raise ASPError(f"No such file: {options.model!r}")
    found = path if path.is_file() else find_folder(options.model, paddle_hub=False)
    assert found
    verdict = verify(found, given_pattern(options), options.layout)
    if picture:
        from .plot import draw

        draw(verdict, picture)
    print(json.dumps(_as_json(verdict)) if options.json else _as_text(verdict))
    return int(bool(verdict.failures))


def _as_json(verdict: Verdict) -> dict[str, object]:
    first = next(iter(verdict.failures), None)
    return {
        "ok": first is None,
        "pattern": str(verdict.pattern),
        "mask_algo": verdict.pattern.algo,
        "layout": verdict.layout,
        "checked": len(verdict.checked),
        "checked_share": _checked_share(verdict),
        "skipped": len(verdict.weights) - len(verdict.checked),
        "failed": len(verdict.failures),
        "first_problem": first and f"{first.name} {first.problem}",
        "weights": [asdict(weight) for weight in verdict.weights],
    }


def _as_text(verdict: Verdict) -> str:
    pattern, checked, failures = verdict.pattern, verdict.checked, verdict.failures
    header = ("weight", "shape", "dtype", "density", "pattern", "kernel sizes", "status")
    lines = [table([header, *(_row(weight, pattern) for weight in verdict.weights)]), "", *_remarks(verdict)]
    share = _checked_share(verdict)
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


def _checked_share(verdict: Verdict) -> float:
    checked = sum(math.prod(weight.shape) for weight in verdict.checked)
    return checked / sum(math.prod(weight.shape) for weight in verdict.weights)


def _remarks(verdict: Verdict) -> list[str]:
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
