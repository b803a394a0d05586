"""A lock on a file's name, which keeps two processes out of one folder and ends with its process."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import warn_once

# The process that holds each lock. A second open and close of the file would release it.
_HELD: dict[Path, int] = {}


class LockedError(Exception):
    """Another process holds the lock."""


def is_held_here(path: Path) -> bool:
    return _HELD.get(path.resolve()) == os.getpid()


@contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Hold the lock `path`, and remove the file afterwards. A process may take a lock that it holds.

    It is a POSIX lock and not `flock`, because a forked data loader that outlives a killed run would inherit
    the latter, and block the restart.
    """
    if is_held_here(path):
        yield
        return
    path = path.resolve()
    try:
        descriptor = _acquire(path, wait)
    except OSError as error:
        warn_once(f"Cannot lock {path} ({error.strerror}), so nothing keeps a second run out of that folder.")
        descriptor = None
    _HELD[path] = os.getpid()
    try:
        yield
    finally:
        del _HELD[path]
        with suppress(OSError):
            path.unlink()
        if descriptor is not None:
            os.close(descriptor)


def _acquire(path: Path, wait: bool) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            # The last holder may have removed the file since it was opened.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    return descriptor
        except OSError as error:
            os.close(descriptor)
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise LockedError(path) from None
            raise
        os.close(descriptor)
