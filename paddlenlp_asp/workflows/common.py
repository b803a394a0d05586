"""What the workflows share: checks of their arguments, their result, and a clean state to run in."""

import functools
import json
import logging
import math
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from numbers import Real
from pathlib import Path
from types import SimpleNamespace, UnionType
from typing import Any, Literal, ParamSpec, Union, get_args, get_origin

import numpy as np

from ..config import ASPConfig
from ..errors import ASPError, needs_attention, parse_choice, printable, require_paddle, tell_once, warn_once
from ..files import user_path
from ..runtime.patching import replaced

Words = str | Sequence[str]
Dtype = Literal["float32", "float16", "bfloat16"]
Target = Literal["cpu", "tensorrt"]
_Options = ParamSpec("_Options")
_MOST_THREADS = 8
# Paddle sets this variable when it is imported, so it is read before.
_MAY_USE_ALL_CORES = "OMP_NUM_THREADS" not in os.environ


class Result(SimpleNamespace):
    """What a workflow found. It prints as its command does, and has the keys of `--json` as attributes."""

    __slots__ = ("_text",)

    def __init__(self, text: str = "", as_json: bool = False, /, **values: Any) -> None:
        super().__init__(**values)
        self._text = json.dumps(values) if as_json else text

    def __repr__(self) -> str:
        return self._text

    def __reduce__(self) -> Any:
        return Result, (self._text,), vars(self)


def workflow(function: Callable[_Options, Result]) -> Callable[_Options, Result]:
    """Check the keywords against their annotations, and keep the libraries' chatter off standard output."""

    @functools.wraps(function)
    def checked(*args: Any, **options: Any) -> Result:
        options = {
            name: _checked(name, value, function.__annotations__.get(name)) for name, value in options.items()
        }
        # A workflow that another one calls does not repeat what was said.
        if sys.stdout is not sys.stderr:
            warn_once.cache_clear()
            tell_once.cache_clear()
        with warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.simplefilter("ignore")
            try:
                return function(*args, **options)
            except (FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
                raise ASPError(
                    f"Cannot use {error.filename}: {error.strerror}." if error.filename else str(error)
                ) from error

    return checked


def types_in(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _checked(name: str, value: Any, annotation: Any) -> Any:
    first, *others = types_in(annotation)
    if value is None and type(None) in others:
        return None
    if get_origin(first) is Literal:
        return parse_choice(get_args(first), name, value)
    if first == Sequence[int]:
        return [_checked(name, item, int) for item in np.ravel(np.array(value, object))]
    if first not in (int, float):
        return value
    if not (isinstance(value, Real) and 0 < float(value) < math.inf and first(value) == value):
        raise ASPError(
            f"{name} must be {'an integer' if first is int else 'a number'} above 0, not {value!r}."
        )
    return first(value)


def given(**settings: Any) -> dict[str, Any]:
    """Check the settings that are not None, and return them. The model's own fill in the others later."""
    settings = {name: value for name, value in settings.items() if value is not None}
    ASPConfig.parse(**settings)
    return settings


def check_label_column(column: str | None, eval_file: Any) -> None:
    if column and eval_file is None:
        raise ASPError("--label_column is for --eval_file. The labels of --text_file are never read.")


def command_line(*words: Any) -> str:
    """Return a command of this program that is safe to paste into a shell."""
    return printable(shlex.join(["paddlenlp-asp", *map(str, words)]))


@contextmanager
def using_paddle(device: str | None = "cpu", dtype: str = "float32") -> Iterator[None]:
    """Give Paddle the state of a new process, on `device`, and restore the caller's state afterwards."""
    try:
        require_paddle()
    except ImportError as error:
        raise ASPError(str(error)) from None
    with ExitStack() as stack:
        # Some of the libraries configure the root logger.
        stack.enter_context(replaced(logging.root, "handlers", list(logging.root.handlers)))
        stack.callback(logging.root.setLevel, logging.root.level)
        import paddle
        from paddlenlp.utils.log import logger

        from ..runtime.random_state import own_random_state

        # Importing them puts filters of their own in front.
        warnings.simplefilter("ignore")
        stack.callback(logger.logger.setLevel, logger.logger.level)
        stack.enter_context(replaced(logger.logger, "filters", [*logger.logger.filters, needs_attention]))
        stack.callback(paddle.set_device, paddle.get_device())
        stack.callback(paddle.set_default_dtype, paddle.get_default_dtype())
        logger.logger.setLevel("WARNING")
        paddle.set_default_dtype("float32")
        try:
            paddle.set_device(device or paddle.get_device())
        except ValueError as error:
            raise ASPError(f"Cannot use the device {device!r}: {error}") from None
        if dtype != "float32" and paddle.get_device() == "cpu":
            raise ASPError(f"Paddle cannot compute {dtype} on a CPU. Omit --dtype.")
        if _MAY_USE_ALL_CORES and paddle.distributed.get_world_size() == 1:
            paddle.base.core.set_num_threads(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
        for context in (own_random_state(0), paddle.utils.unique_name.guard(), paddle.enable_grad()):
            stack.enter_context(context)
        yield


class FailedRun(ASPError):
    """The input was good, but the result is not."""

    exit_status = 1


def picture_path(name: str | os.PathLike[str] | None) -> Path | None:
    if name and Path(name).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ASPError(f"--plot takes a .png, .svg or .pdf file, not {name!r}.")
    return user_path(name) if name else None
