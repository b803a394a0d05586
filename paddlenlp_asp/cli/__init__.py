"""`paddlenlp-asp`. A command imports Paddle only when it runs, so that the others start at once."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from . import kernels as kernels

# isort: split
from ..errors import ASPError, nearest, short_errors
from . import compare, evaluate, export, prune, recover, verify

_COMMANDS = {
    "prune": prune,
    "recover": recover,
    "compare": compare,
    "eval": evaluate,
    "verify": verify,
    "export": export,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ASPError(f"{message}. See {self.prog} --help.")


class _PrintVersion(argparse.Action):
    """Look the release up only when asked, so that no command pays for it or needs an installed package."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(parser.prog, version("paddlenlp-asp"))
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    with short_errors():
        options = parse(sys.argv[1:] if argv is None else argv)
        return _COMMANDS[options.command].run(options)


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        "paddlenlp-asp", description="Prune, recover, compare, verify and export N:M sparse models."
    )
    parser.add_argument(
        "--version",
        action=_PrintVersion,
        nargs=0,
        default=argparse.SUPPRESS,
        help="show the release and exit",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            epilog=f"example:\n  paddlenlp-asp {name} {module.EXAMPLE}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
    options, unknown = parser.parse_known_args([_with_underscores(word) for word in words])
    if unknown:
        word = unknown[0].partition("=")[0]
        raise ASPError(f"Unexpected {word!r}.{nearest(word, (f'--{name}' for name in vars(options)))}")
    return options


def _with_underscores(word: str) -> str:
    name, equals, value = word.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if word.startswith("--") else word
