"""How the package reports a user's mistake."""

import difflib
import errno
import functools
import logging
import math
import os
import re
import reprlib
import signal
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from numbers import Real
from threading import current_thread, main_thread

from safetensors import SafetensorError


class ASPError(ValueError):
    """Bad input. The message names the cause and is fit to show without a traceback."""

    exit_status = 2


@functools.cache
def warn_once(message: str) -> None:
    """Warn through PaddleNLP's logger, without importing Paddle."""
    logging.getLogger("PaddleNLP").warning(message)


@functools.cache
def tell_once(message: str) -> None:
    """Print a choice that the package has made for the user, whatever the level of logging."""
    print(printable(message), file=sys.stderr)


def needs_attention(record: logging.LogRecord) -> bool:
    """Filter out what PaddleNLP warns of in ordinary runs, which the user can do nothing about."""
    return not record.getMessage().startswith(("evaluation_strategy reset to", "Asynchronous saving is not"))


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `word`, or nothing if none is close."""
    names = sorted(choices)
    close = difflib.get_close_matches(word, names, n=1) + [name for name in names if word in name]
    return f" Did you mean {close[0]!r}?" if word and close else ""


def parse_choice(choices: Collection[str], name: str, value: object) -> str:
    """Return `value` as text if it is one of the `choices` for the setting `name`, and raise otherwise."""
    text = str(value).strip()
    if text not in choices:
        raise ASPError(f"Unknown {name} {value!r}: choose from {', '.join(choices)}.{nearest(text, choices)}")
    return text


def parse_number(name: str, value: object, least: float | None = None, most: float = math.inf) -> float:
    """Return `value` if it is a finite number from `least` to `most`. Without `least`, it must be above 0."""
    number = float(value) if isinstance(value, Real) else math.nan
    if least is None:
        is_valid = 0 < number < most
        wanted = "above 0"
    else:
        is_valid = least <= number <= most and math.isfinite(number)
        wanted = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    if not is_valid:
        raise ASPError(f"{name} must be a number {wanted}, not {value!r}.")
    return number


def parse_count(name: str, value: object) -> int:
    """Return `value` as an integer if it is a whole number above 0, and raise otherwise."""
    if not (isinstance(value, Real) and float(value) > 0 and float(value).is_integer()):
        raise ASPError(f"{name} must be an integer above 0, not {value!r}.")
    return int(float(value))


def first_few(names: Iterable[str], shown: int = 3) -> str:
    """Return a list that is short enough for an error, such as `a, b, c and 4 more`."""
    listed = list(names)
    text = ", ".join(listed[:shown])
    if len(listed) > shown:
        text += f" and {len(listed) - shown} more"
    return text


def summary(error: Exception) -> str:
    """Return the start of another library's error on one line, to quote in a message."""
    return " ".join(str(error).split())[:300]


def printable(text: str) -> str:
    """Spell out the control characters in `text`, so that a terminal does not act on them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def require_paddle() -> None:
    """Raise an error that says what to install, if Paddle is missing."""
    if find_spec("paddle") is None:
        raise ImportError(
            "paddlenlp_asp needs PaddlePaddle 3.3. For a CPU: pip install 'paddlepaddle==3.3.*'. "
            "For a GPU: pip install 'paddlepaddle-gpu==3.3.*' "
            "--extra-index-url https://www.paddlepaddle.org.cn/packages/stable/cu126/"
        )


@contextmanager
def explaining(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn another library's error into an `ASPError` that says `what` has failed, and quotes that error.

    Without `kinds` it takes any error, because many libraries raise a dozen unrelated types.
    """
    kinds = kinds or (Exception,)
    try:
        yield
    except ASPError:
        raise
    except kinds as error:
        raise ASPError(f"{what}: {summary(error)}") from error


def check_format(version: object, source: object) -> None:
    """Raise unless something that was stored in `source` has format 1, which is the only one so far."""
    if version not in (1, "1"):
        raise ASPError(
            f"{source} has format {reprlib.repr(version)}, and this release reads format 1. Upgrade "
            "paddlenlp-asp."
        )


@contextmanager
def naming_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Add `path` to the error of a failed write, as on a full disk, which names no file by itself."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from error
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = os.fspath(path)
        raise


@contextmanager
def _interrupt_wins() -> Iterator[None]:
    """After Ctrl-C, end with `KeyboardInterrupt`, even if a library has caught it or raised another error."""
    was_interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal was_interrupted
        was_interrupted = True
        raise KeyboardInterrupt

    # Only the main thread may set a handler, and a program's own handler stays.
    if current_thread() is not main_thread() or signal.getsignal(signal.SIGINT) != signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if was_interrupted:
            raise KeyboardInterrupt


@contextmanager
def short_errors() -> Iterator[None]:
    """Turn a user's mistake into one line and an exit status, in place of a traceback.

    The status is 2 for bad input, a full disk or too little memory, and 130 for Ctrl-C. Other errors pass.

    Returns:
        A context manager, to put around a script's `main()`.
    """
    try:
        with _interrupt_wins():
            yield
    except KeyboardInterrupt:
        # On a terminal, the line holds a progress bar or the echo of the key.
        print("\nInterrupted." if sys.stderr.isatty() else "Interrupted.", file=sys.stderr)
        raise SystemExit(130) from None
    except Exception as error:
        message = _message(error)
        if message is None:
            raise
        # It may quote a name or a cell of any length.
        if len(message) > 1000:
            message = f"{message[:500]} ... {message[-500:]}"
        for line in f"error: {message}".split("\n"):
            print(printable(line), file=sys.stderr)
        raise SystemExit(getattr(error, "exit_status", 2)) from None


def _message(error: Exception) -> str | None:
    """Return what to tell the user of `error`, or None if it is a fault of the program."""
    if isinstance(error, MemoryError):
        # Paddle puts pages of advice around this sentence.
        found = re.search(r"Cannot allocate [^\n]*", str(error))
        cause = found[0] if found else summary(error)
        cause = cause.rstrip(".") or "The host has no more"
        return f"Out of memory. {cause}. Try a smaller batch, sequence length or number of samples."
    # Native writers, such as those of tokenizers, raise a plain Exception.
    if os.strerror(errno.ENOSPC) in str(error):
        return f"The disk is full. {summary(error)}"
    return str(error) if isinstance(error, (ASPError, OSError)) else None
