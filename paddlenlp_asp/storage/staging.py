"""Atomic checkpoints: a staging folder gets its final name only when every rank has finished writing."""

import logging
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from paddle import distributed

from ..runtime.ranks import fail_together
from .output_folder import finish_files, flush

FOLDER = ".saving"
_BUSY = ".busy-rank-"
# The hidden folders of a checkpoint, of a final model, and of `atomic_folder`, whose name the group holds.
_HIDDEN = re.compile(r"/\.saving(?:-model-\w+/new|(?=/))|/\.([^/]+)\.partial-\w+/new")


class Staging:
    """The folder `output_dir/.saving/NAME`, which holds a marker for each rank that is still writing."""

    def __init__(self, output_dir: str, name: str) -> None:
        self.root = Path(output_dir, FOLDER)
        self.folder = self.root / name
        self.final = Path(output_dir, name)
        self.writes_shared_files = False

    def begin(self) -> None:
        """Create the folder and this rank's marker. It is collective."""
        with fail_together():
            shutil.rmtree(self.root, ignore_errors=True)
        with fail_together():
            self.folder.mkdir(parents=True, exist_ok=True)
            self._marker = mark_busy(self.folder)
        self.writes_shared_files = is_first_on_its_disk(self.folder)

    def finish(self) -> None:
        """Remove this rank's marker and try to commit. It is not collective, so any thread may call it."""
        self._marker.unlink()
        self.commit()

    def commit(self) -> None:
        """Give the checkpoint its name, unless a rank on this disk is still writing, or has done so."""
        claimed = self.root / f"complete-{self.final.name}"
        try:
            names = os.listdir(self.folder)
            if not names or any(name.startswith(_BUSY) for name in names):
                return
            # Of ranks that finish together, one alone succeeds here.
            self.folder.rename(claimed)
        except FileNotFoundError:
            return
        finish_files(claimed)
        if self.final.exists():
            self.final.rename(self.root / f"replaced-{self.final.name}")
        claimed.rename(self.final)
        flush([self.final.parent])

    def abandon(self) -> None:
        """Give the disk its space back. The markers stay, so that no rank commits what is left."""
        for path in self.folder.glob("*"):
            if not path.name.startswith(_BUSY):
                with suppress(OSError):
                    path.unlink()


def name_final_folders(record: logging.LogRecord) -> bool:
    """Filter a log so that its notes name the place that a file gets, and not its staging folder."""
    if record.levelno <= logging.INFO and isinstance(record.msg, str):
        record.msg = _HIDDEN.sub(lambda match: f"/{match[1]}" if match[1] else "", record.msg)
    return True


def mark_busy(folder: Path) -> Path:
    """Leave this rank's marker in a staging folder, and return it."""
    marker = folder / f"{_BUSY}{distributed.get_rank()}"
    marker.touch()
    return marker


def is_first_on_its_disk(folder: str | os.PathLike[str], among: Iterable[int] | None = None) -> bool:
    """Return whether this rank is the lowest of those that are saving into the staging `folder`.

    Machines may or may not share a disk, and a file needs exactly one writer on each. With `among`, only
    those ranks count. Ask before the save's last collective, after which ranks leave.
    """
    rank = distributed.get_rank()
    return not any(Path(folder, f"{_BUSY}{lower}").exists() for lower in among or range(rank) if lower < rank)


def discard(folder: str | os.PathLike[str], **_: bool) -> None:
    """Delete a checkpoint atomically, so that a kill cannot leave half of it under its name."""
    gone = Path(folder).parent / FOLDER / f"deleted-{Path(folder).name}"
    with suppress(FileNotFoundError):
        gone.parent.mkdir(exist_ok=True)
        Path(folder).rename(gone)
    shutil.rmtree(gone, ignore_errors=True)
