"""A pruned block's weights as a stage of a `Journal`."""

from pathlib import Path
from typing import Any

import paddle
from safetensors.numpy import load_file, save_file

from ...errors import naming_write_errors, tell_once
from ...masks.arrays import to_host
from ...runtime.ranks import fail_together, from_first_rank, rank_and_count
from ...storage.journal import record_stage, stage_result
from ...storage.output_folder import atomic_folder
from ..selection import Candidate
from .context import CalibrationContext

_FILE = "weights.safetensors"


def save_block(context: CalibrationContext, pruned: list[Candidate], folder: Path) -> None:
    """Write the `pruned` weights as full matrices, and finish the stage of `folder`. It is collective."""
    matrices = {one.name: context.matrix(one).astype(one.weight.dtype) for one in pruned}
    with fail_together(), naming_write_errors(folder):
        if rank_and_count()[0] == 0:
            with atomic_folder(folder, exist_ok=True) as new:
                save_file({name: to_host(matrix) for name, matrix in matrices.items()}, new / _FILE)
            record_stage(folder, {"rotated": context.sparse.rotated})


def restore_block(context: CalibrationContext, candidates: list[Candidate], folder: Path) -> list[Candidate]:
    """Give their saved values to those `candidates` that an earlier run has pruned, and return them.

    It is collective, and only the first rank needs to see the folder.
    """
    saved: Any = None
    with fail_together():
        if rank_and_count()[0] == 0:
            tell_once(f"Reusing the finished blocks in {folder.parent}.")
            saved = stage_result(folder), load_file(folder / _FILE)
    result, matrices = from_first_rank(saved)
    context.sparse.rotated |= result["rotated"]
    pruned = [candidate for candidate in candidates if candidate.name in matrices]
    for candidate in pruned:
        context.commit(candidate, paddle.to_tensor(matrices[candidate.name]).astype("float32"))
    return pruned
