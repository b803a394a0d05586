"""The files of a folder that make up a corpus. Whatever is left out is named."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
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
    formats = {path: format_by_name(path) or _sniffed(path, encoding) for path in everything}
    files = [path for path in everything if formats[path]]
    data = [path for path in files if not _DESCRIPTION.fullmatch(path.name)]
    if any(formats[path] is Format.TEXT for path in data):
        # Beside prose, a table without a text heading describes the files.
        tables = [path for path in data if formats[path] is Format.DELIMITED]
        listings = [path for path in tables if not holds_text_column(first_lines(path, encoding), 1)]
        files, data = ([path for path in paths if path not in listings] for paths in (files, data))
    # Beside records, a README describes the data. Beside other prose, it is more prose.
    if data != files and any(format_of(path, encoding) is not Format.TEXT for path in data):
        files = data
    others = sorted(set(everything) - set(files), key=lambda path: (-path.stat().st_size, path))
    unread = [path for path in others if not _DESCRIPTION.fullmatch(path.name)]
    size = sum(path.stat().st_size for path in files)
    archives = [path for path in unread if set(ARCHIVES) & set(path.suffixes) and path.stat().st_size > size]
    if files and unread and (archives or not data):
        unread = archives or unread
        raise ASPError(
            f"Cannot read {unread[0]}. Unpack it, or give it the suffix .txt, .jsonl, .csv or .parquet."
        )
    if not files:
        listed = f", only {_names(others, folder)}" if others else ""
        raise ASPError(f"The corpus is empty: {folder} has no text, JSON Lines, CSV or Parquet file{listed}.")
    warn_of_unread(others, folder)
    return files


def warn_of_unread(paths: list[Path], folder: Path) -> None:
    if paths:
        warn_once(f"These files in {folder} are not read as part of the corpus: {_names(paths, folder)}.")


def _names(paths: list[Path], folder: Path) -> str:
    return first_few((str(path.relative_to(folder)) for path in paths), 10)


def _sniffed(path: Path, encoding: str | None) -> Format | None:
    with suppress(ASPError):
        return None if data_suffix(path) else format_of(path, encoding)
    return None
