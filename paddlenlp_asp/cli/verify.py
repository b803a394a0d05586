"""Check that a saved model has the pattern. Exits 0 if it does, 1 if not, and 2 if it cannot be read."""

import argparse
import json
import math
from dataclasses import asdict
from pathlib import Path

from ..errors import ASPError, first_few, printable
from ..export.verify import KERNEL_MULTIPLE, Verdict, verify
from ..files import user_path
from ..models.source import find_folder
from ..pruning.report import table
from .common import add_pattern, given_pattern


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, one weights file, or a Hugging Face name")
    add_pattern(parser)
    parser.add_argument(
        "--layout", choices=("paddle", "hf"), help="how Linear weights are stored (default: as the files say)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--plot", metavar="FILE", help="draw the layers and a patch of a mask: .png, .svg or .pdf"
    )


def run(options: argparse.Namespace) -> int:
    if options.plot and Path(options.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ASPError(f"--plot takes a .png, .svg or .pdf file, not {options.plot!r}.")
    path = user_path(options.model)
    found = path if path.is_file() else find_folder(options.model, paddle_hub=False)
    assert found
    verdict = verify(found, given_pattern(options), options.layout)
    if options.plot:
        from .plot import draw

        draw(verdict, user_path(options.plot))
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
        "weights": [asdict(one) for one in verdict.weights],
    }


def _as_text(verdict: Verdict) -> str:
    pattern, checked, failures = verdict.pattern, verdict.checked, verdict.failures
    rows = [("weight", "shape", "dtype", "density", "pattern", "kernel sizes", "status")]
    for one in verdict.weights:
        rows.append(
            (
                printable(one.name),
                "x".join(map(str, one.shape)),
                one.dtype,
                f"{one.density:.3f}",
                str(pattern) if one.holds else "dense" if one.density > 0.99 else f"not {pattern}",
                "yes" if one.kernel_sizes else "no",
                "FAILED" if one.failed else printable(f"skipped: {one.skipped}") if one.skipped else "ok",
            )
        )
    lines = [table(rows), "", *_remarks(verdict)]
    scope = (
        f"They hold {_checked_share(verdict):.0%} of the matrices' values, in the {verdict.layout} layout."
    )
    if not failures:
        return "\n".join([*lines, f"OK: all {len(checked)} checked weights are {pattern}. {scope}"])
    if unsound := sum(one.failed for one in checked):
        lines.append(f"FAILED: {unsound} of {len(checked)} checked weights fail {pattern}. {scope}")
    return "\n".join(
        [*lines, printable(f"{'First' if unsound else 'FAILED'}: {failures[0].name} {failures[0].problem}")]
    )


def _checked_share(verdict: Verdict) -> float:
    return sum(math.prod(one.shape) for one in verdict.checked) / sum(
        math.prod(one.shape) for one in verdict.weights
    )


def _remarks(verdict: Verdict) -> list[str]:
    checked, pattern = verdict.checked, verdict.pattern
    counted = {
        f"Sparse kernels cannot take a size that is no multiple of {KERNEL_MULTIPLE}": [
            one for one in checked if not one.kernel_sizes
        ],
        f"Left dense, because {pattern.m} does not divide their size": [
            one for one in verdict.weights if "not a multiple" in (one.skipped or "")
        ],
        "All zeros": [one for one in checked if not one.density],
        "LoRA factors, which are not checked": [one for one in verdict.weights if "lora_" in one.name],
    }
    remarks = [
        printable(f"{what}: {first_few((one.name for one in found), 1)}.")
        for what, found in counted.items()
        if found
    ]
    if (pattern.n, pattern.m) != (2, 4):
        remarks.append("Sparse tensor cores take 2:4 weights.")
    if verdict.latent:
        remarks.append(
            "These are the latent weights of an unfinished sr_ste run: `paddlenlp-asp prune` ends it."
        )
    return remarks
