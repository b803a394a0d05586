"""A pruned block's weights as a stage of a `Journal`."""

from pathlib import Path

import paddle
from safetensors import safe_open
from safetensors.numpy import save_file

from ...errors import naming_write_errors, tell_once
from ...masks.arrays import to_host
from ...storage.journal import record_stage, stage_result
from ...storage.output_folder import atomic_folder
from ..selection import Candidate
from .context import CalibrationContext

_FILE = "weights.safetensors"


def save_block(context: CalibrationContext, pruned: list[Candidate], folder: Path) -> None:
    """Write the `pruned` weights, and finish the stage of `folder`."""
    with naming_write_errors(folder):
        with atomic_folder(folder, exist_ok=True) as new:
            save_file({candidate.name: to_host(candidate.weight) for candidate in pruned}, new / _FILE)
        record_stage(folder, {"rotated": context.sparse.rotated})


def restore_block(context: CalibrationContext, candidates: list[Candidate], folder: Path) -> list[Candidate]:
    """Give their saved values to those `candidates` that an earlier run has pruned, and return them."""
    tell_once(f"Reusing the finished blocks in {folder.parent}.")
    context.sparse.rotated |= stage_result(folder)["rotated"]
    with safe_open(folder / _FILE, "np") as file:
        names = file.keys()
        pruned = [candidate for candidate in candidates if candidate.name in names]
        for candidate in pruned:
            context.commit(candidate, paddle.to_tensor(file.get_tensor(candidate.name)))
    return pruned
