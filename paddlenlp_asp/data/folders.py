"""The files of a folder that make up a corpus. Whatever is left out is named."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import ASPError, first_few, warn_once
from ..files import ARCHIVES
from .delimited import first_lines
from .records import Format, data_suffix, format_by_name, format_of, holds_text_column

_DESCRIPTION = re.compile(r"(readme[\w.-]*|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)


def files_in(folder: Path) -> list[Path]:
    """Return the files that are not hidden, through links too. A folder that is reached twice counts once."""
    return sorted(_walk(folder, set()))


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    # Real folders first, so that a link to one of them does not rename its files.
    for path in sorted(folder.iterdir(), key=lambda path: (path.is_symlink(), path)):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _walk(path, seen)
        elif path.is_file():
            yield path
        elif not path.exists():
            raise ASPError(f"{path} is a link to {os.readlink(path)}, which does not exist.")


def corpus_files(folder: Path, encoding: str | None) -> list[Path]:
    """Return the files to read, and warn of the others."""
    everything = files_in(folder)
    descriptions = {path for path in everything if _DESCRIPTION.fullmatch(path.name)}
    formats = {path: _format_of(path, encoding) for path in everything}
    readable = set(filter(formats.get, everything))
    data = readable - descriptions
    if Format.TEXT in map(formats.get, data):
        # Beside prose, a table without a text heading describes the files.
        for path in sorted(data):
            if formats[path] is Format.DELIMITED and not holds_text_column(first_lines(path, encoding), 1):
                data.remove(path)
    # Beside records, a README describes the data. Beside other prose, it is more prose.
    prose = readable & descriptions
    if prose and any(format_of(path, encoding) is not Format.TEXT for path in sorted(data)):
        prose.clear()
    files = data | prose

    others = sorted((path for path in everything if path not in files), key=os.path.getsize, reverse=True)
    if not files:
        listed = f", only {_names(others, folder)}" if others else ""
        raise ASPError(f"The corpus is empty: {folder} has no text, JSON Lines, CSV or Parquet file{listed}.")
    # The real corpus may be an archive that is larger than all that is read, or any file beside a README.
    size = sum(map(os.path.getsize, files))
    unread = [path for path in others if path not in descriptions]
    suspects = [path for path in unread if set(ARCHIVES) & set(path.suffixes) and path.stat().st_size > size]
    if not data:
        suspects += unread
    if suspects:
        raise ASPError(
            f"Cannot read {suspects[0]}. Unpack it, or give it the suffix .txt, .jsonl, .csv or .parquet."
        )
    warn_of_unread(others, folder)
    return sorted(files)


def warn_of_unread(paths: list[Path], folder: Path) -> None:
    """Name the files of a corpus's folder that are left out, if there are any."""
    if paths:
        warn_once(f"These files in {folder} are not read as part of the corpus: {_names(paths, folder)}.")


def _names(paths: list[Path], folder: Path) -> str:
    return first_few((str(path.relative_to(folder)) for path in paths), 10)


def _format_of(path: Path, encoding: str | None) -> Format | None:
    """Return the format that a file's suffix names. Without a suffix, its first lines decide."""
    if data_suffix(path):
        return format_by_name(path)
    try:
        return format_of(path, encoding)
    except ASPError:
        return None
