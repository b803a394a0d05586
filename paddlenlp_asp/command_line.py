"""The parser of both the commands' and the scripts' command lines."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import NoReturn

from .errors import ASPError


class Parser(ArgumentParser):
    """A parser that takes dashes for underscores, and reports a mistake without printing its usage."""

    def read(self, words: Iterable[str]) -> tuple[Namespace, list[str]]:
        """Return the options in `words`, and the words that belong to none."""
        return self.parse_known_args(list(map(_with_underscores, words)))

    def error(self, message: str) -> NoReturn:
        raise ASPError(f"{message}. See {self.prog} --help.")


def _with_underscores(word: str) -> str:
    """Turn `--output-dir=a-b` into `--output_dir=a-b`. Other words stay as they are."""
    return re.sub(r"(?<=^--)[\w-]+", lambda name: name[0].replace("-", "_"), word)
