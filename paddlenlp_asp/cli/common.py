"""What several commands share."""

import argparse
import os
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..config import DTYPES, PATTERN_SETTINGS, ASPConfig
from ..errors import ASPError, printable, require_paddle
from ..files import user_path

_MOST_THREADS = 8
TEXT_FORMATS = "text, chats, a table or token ids: a file or a folder"


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a PaddleNLP or Hugging Face model's folder or name")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, gpu or gpu:N (default: a GPU if there is one)")


def add_compute_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="half precision needs a GPU")


def add_saved_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format", choices=("paddle",), help="save for PaddleNLP (default: as the model came)"
    )


def command_line(*words: str) -> str:
    """Return a command of this program that is safe to paste into a shell."""
    return printable(shlex.join(["paddlenlp-asp", *words]))


def add_text_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max_seq_length", type=count, help="tokens in each (default: 512 at most)")
    parser.add_argument("--encoding", help="the text's encoding, such as gb18030 (default: detected)")


def add_pattern(parser: argparse.ArgumentParser) -> None:
    for setting in fields(ASPConfig):
        if setting.name in PATTERN_SETTINGS:
            globs: dict[str, Any] = {"nargs": "+", "metavar": "GLOB"} if setting.default is None else {}
            default = f"Default: the model's own, else {setting.default or 'none'}."
            parser.add_argument(f"--{setting.name}", help=f"{setting.metadata['help']} {default}", **globs)


def given_pattern(options: argparse.Namespace) -> dict[str, object]:
    return {name: value for name in PATTERN_SETTINGS if (value := getattr(options, name)) is not None}


def picture_path(name: str | None) -> Path | None:
    if name and Path(name).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ASPError(f"--plot takes a .png, .svg or .pdf file, not {name!r}.")
    return user_path(name) if name else None


def count(text: str) -> int:
    with suppress(ValueError):
        if (number := float(text)) >= 1 and number.is_integer():
            return int(number)
    raise argparse.ArgumentTypeError(f"must be an integer above 0, not {text!r}")


@contextmanager
def using_paddle(device: str | None = "cpu", dtype: str = "float32") -> Iterator[None]:
    """Import Paddle quietly and choose its device. Inside, nothing reaches standard output."""
    try:
        require_paddle()
    except ImportError as error:
        raise ASPError(str(error)) from None
    # Paddle sets this variable when it is imported, so look first.
    may_use_all_cores = "paddle" not in sys.modules and "OMP_NUM_THREADS" not in os.environ
    with warnings.catch_warnings(), redirect_stdout(sys.stderr):
        warnings.simplefilter("ignore")
        import paddle
        from paddlenlp.utils.log import logger

        # Importing them puts filters of their own in front.
        warnings.simplefilter("ignore")
        try:
            paddle.set_device(device or paddle.get_device())
        except ValueError as error:
            raise ASPError(f"Cannot use the device {device!r}: {error}") from None
        if dtype != "float32" and paddle.get_device() == "cpu":
            raise ASPError(f"Paddle cannot compute {dtype} on a CPU. Omit --dtype.")
        if may_use_all_cores and paddle.distributed.get_world_size() == 1:
            # Paddle's matrix products use one thread unless they are told otherwise.
            paddle.base.core.set_num_threads(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
        level = logger.logger.level
        logger.logger.setLevel("WARNING")
        try:
            yield
        finally:
            logger.logger.setLevel(level)
