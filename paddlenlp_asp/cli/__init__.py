"""`paddlenlp-asp`. Each command calls the function of its name, and has its keywords and their help."""

import argparse
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal, get_args, get_origin

from ..command_line import Parser
from ..errors import ASPError, nearest, short_errors

# Ctrl-C must work during these imports too.
with short_errors():
    from .. import bench, compare, compress, evaluate, export, prune, recover, verify
    from ..workflows.common import Result
    from ..workflows.options import types_in
    from ..workflows.paddle_state import owns_process

# Each command has its function, and an example for its help.
_COMMANDS: dict[str, tuple[Callable[..., Result], str]] = {
    "compress": (compress, "my-model --text_file train.csv --max_loss 0.01 --output_dir out"),
    "prune": (prune, "my-model --calibration_file train.txt --output_dir pruned"),
    "recover": (recover, "pruned --teacher my-model --train_file train.txt --output_dir recovered"),
    "compare": (compare, "my-model recovered --text_file test.txt --layers"),
    "eval": (evaluate, "recovered --text_file test.txt --num_samples 16"),
    "verify": (verify, "recovered --plot layers.png"),
    "export": (export, "recovered --format onnx --quantize int8 --calibration_file a.txt --output_dir int8"),
    "bench": (bench, "dense/model.onnx int8/model.onnx --batch_sizes 1 8 32"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and print its result. Return 1 if that is not `ok`, and otherwise 0."""
    if argv is None:
        argv = sys.argv[1:]
    with short_errors():
        options = vars(parse(argv))
        function, _ = _COMMANDS[options.pop("command")]
        owns_process.set(True)
        result = function(**options)
        # Of several ranks, only the first has something to print.
        if str(result):
            print(result)
        return 0 if getattr(result, "ok", True) else 1


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Return the `command` that `words` name, and the arguments of its function."""
    options, unknown = _build_parser().read(words)
    if unknown:
        word = unknown[0].partition("=")[0]
        known = [f"--{name}" for name in vars(options)]
        raise ASPError(f"Unexpected {word!r}.{nearest(word, known)}")
    return options


def _build_parser() -> Parser:
    """Make a command of each function, from its signature and its docstring."""
    parser = Parser("paddlenlp-asp", description="Make N:M sparse models, and check them.")
    # A checkout that is not installed has no version.
    with suppress(PackageNotFoundError):
        parser.add_argument("--version", action="version", version=f"%(prog)s {version('paddlenlp-asp')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (function, example) in _COMMANDS.items():
        summary, _, arguments = (inspect.getdoc(function) or "").partition("\n")
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"example:\n  paddlenlp-asp {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        helps = dict(re.findall(r"^    (\w+): (.*)", arguments, re.MULTILINE))
        for parameter in inspect.signature(function).parameters.values():
            _add_option(command, parameter, helps.get(parameter.name))
    return parser


def _add_option(parser: argparse.ArgumentParser, parameter: inspect.Parameter, help: str | None) -> None:
    """Add a keyword as an option, and any other parameter as a positional argument."""
    types = types_in(parameter.annotation)
    settings: dict[str, Any] = {"help": help}
    if Sequence in map(get_origin, types):
        settings["nargs"] = "+"
    if parameter.kind is not parameter.KEYWORD_ONLY:
        parser.add_argument(parameter.name, metavar=parameter.name.upper(), **settings)
        return
    if types[0] is bool:
        settings["action"] = "store_true"
    elif types[0] in (int, float, Sequence[int]):
        settings["type"] = _number
    elif get_origin(types[0]) is Literal:
        settings["choices"] = get_args(types[0])
    if parameter.default is parameter.empty:
        settings["required"] = True
    else:
        settings["default"] = parameter.default
    parser.add_argument(f"--{parameter.name}", **settings)


def _number(text: str) -> float | str:
    """Read a number. Any other text passes, so that the workflow can say what the value has to be."""
    with suppress(ValueError):
        return int(text) if text.isdecimal() else float(text)
    return text
