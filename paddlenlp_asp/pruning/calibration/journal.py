"""The blocks that a `prune` has finished, kept on disk so that a run which was stopped goes on from there."""

from pathlib import Path

import paddle
from safetensors import safe_open
from safetensors.numpy import save_file

from ...errors import naming_write_errors, tell_once
from ...masks.arrays import to_host
from ...storage.digest import digest_of
from ...storage.output_folder import atomic_folder
from ..selection import Candidate
from .context import CalibrationContext
from .tracing import Group

# It is a part of each block's name, so blocks of another format are never read.
_FORMAT_VERSION = 1
_FILE = "weights.safetensors"


class Journal:
    """Without a `folder`, it keeps nothing. `inputs` is a digest of all that decides the pruned weights."""

    def __init__(self, folder: Path | None = None, inputs: str = "") -> None:
        self._folder, self._inputs = folder, inputs

    def has(self, groups: list[Group]) -> bool:
        return self._folder is not None and self._place(groups).is_dir()

    def save(self, context: CalibrationContext, groups: list[Group], done: list[Candidate]) -> None:
        """Keep the weights that are `done`, out of `groups`."""
        if self._folder is None:
            return
        arrays = {candidate.name: to_host(candidate.weight) for candidate in done}
        with naming_write_errors(self._folder), atomic_folder(self._place(groups), exist_ok=True) as folder:
            save_file(arrays, folder / _FILE, {"rotated": str(context.has_rotated)})

    def restore(self, context: CalibrationContext, groups: list[Group]) -> list[Candidate]:
        """Write the kept weights into the model, and return them."""
        tell_once(f"Resuming from the finished blocks in {self._folder}.")
        with safe_open(self._place(groups) / _FILE, "np") as file:
            context.has_rotated |= file.metadata()["rotated"] == "True"
            names = set(file.keys())
            done = [candidate for group in groups for candidate in group if candidate.name in names]
            for candidate in done:
                context.commit(candidate, paddle.to_tensor(file.get_tensor(candidate.name)))
        return done

    def _place(self, groups: list[Group]) -> Path:
        assert self._folder
        return self._folder / digest_of(
            [_FORMAT_VERSION, self._inputs, [one.name for group in groups for one in group]]
        )
