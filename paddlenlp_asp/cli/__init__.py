"""`paddlenlp-asp`. Each command calls the function of its name, and has its keywords and their help."""

import argparse
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import Any, Literal, NoReturn, get_args, get_origin

from ..errors import ASPError, nearest, short_errors

# Ctrl-C must work during these imports too.
with short_errors():
    from .. import bench, compare, compress, evaluate, export, prune, recover, verify
    from ..workflows.common import Result
    from ..workflows.options import types_in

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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ASPError(f"{message}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> int:
    with short_errors():
        options = vars(parse(sys.argv[1:] if argv is None else argv))
        result = _COMMANDS[options.pop("command")][0](**options)
        if text := str(result):
            print(text)
        return 0 if getattr(result, "ok", True) else 1


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser("paddlenlp-asp", description="Make N:M sparse models, and check them.")
    release = version("paddlenlp-asp") if "--version" in words else ""
    parser.add_argument("--version", action="version", version=f"%(prog)s {release}")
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
    options, unknown = parser.parse_known_args([_with_underscores(word) for word in words])
    if unknown:
        word = unknown[0].partition("=")[0]
        raise ASPError(f"Unexpected {word!r}.{nearest(word, (f'--{name}' for name in vars(options)))}")
    return options


def _add_option(parser: argparse.ArgumentParser, parameter: inspect.Parameter, help: str | None) -> None:
    types, settings = types_in(parameter.annotation), dict[str, Any](help=help)
    if any(get_origin(kind) is Sequence for kind in types):
        settings["nargs"] = "+"
    if parameter.kind is not parameter.KEYWORD_ONLY:
        parser.add_argument(parameter.name, metavar=parameter.name.upper(), **settings)
        return
    settings |= {"required": True} if parameter.default is parameter.empty else {"default": parameter.default}
    if bool in types:
        settings["action"] = "store_true"
    elif {int, float, Sequence[int]}.intersection(types):
        settings["type"] = _number
    elif get_origin(types[0]) is Literal:
        settings["choices"] = get_args(types[0])
    parser.add_argument(f"--{parameter.name}", **settings)


def _number(text: str) -> float | str:
    """The workflow checks the value, and says what it has to be."""
    with suppress(ValueError):
        return int(text) if text.isdecimal() else float(text)
    return text


def _with_underscores(word: str) -> str:
    name, equals, value = word.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if word.startswith("--") else word
