"""Check that a saved model has the pattern. Exits 0 if it does, 1 if not, and 2 if it cannot be read."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from ..checkpoint.source import find_folder
from ..checkpoint.verify import KERNEL_MULTIPLE, Verdict, verify
from ..errors import ASPError, printable
from ..pruning.report import table
from .common import add_pattern, given_pattern


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, one weights file, or a Hugging Face name")
    add_pattern(parser, recorded=True)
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
    path = Path(options.model).expanduser()
    found = path if path.is_file() else find_folder(options.model, paddle_hub=False)
    assert found
    verdict = verify(found, given_pattern(options), options.layout)
    if options.plot:
        from .plot import draw

        draw(verdict, Path(options.plot).expanduser())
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
                printable(f"skipped: {one.skipped}") if one.skipped else "FAILED" if one.failed else "ok",
            )
        )
    lines = [table(rows), ""]
    if unsuited := sum(not one.kernel_sizes for one in checked):
        lines.append(
            f"{unsuited} of the checked weights have a size that is no multiple of {KERNEL_MULTIPLE}, "
            "which sparse kernels need."
        )
    if (pattern.n, pattern.m) != (2, 4):
        lines.append("Sparse tensor cores take 2:4 weights.")
    if not failures:
        return "\n".join(
            [*lines, f"OK: all {len(checked)} checked weights are {pattern} ({verdict.layout} layout)."]
        )
    lines.append(
        f"FAILED: {len(failures)} of {len(checked)} checked weights fail {pattern} ({verdict.layout} layout)."
    )
    lines.append(printable(f"First: {failures[0].name} {failures[0].problem}"))
    if verdict.latent:
        lines.append(
            "This checkpoint holds the latent weights of an unfinished sr_ste run. "
            "`paddlenlp-asp prune` makes them sparse."
        )
    return "\n".join(lines)
