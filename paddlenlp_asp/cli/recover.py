"""Win back a pruned model's accuracy, by distilling it from its dense original on text without labels."""

import argparse
import math
from contextlib import suppress

from ..config import ASPConfig
from ..errors import ASPError
from ..files import user_path
from ..models.source import check_model_name
from ..scripting.tokens import check_text
from .common import (
    TEXT_FORMATS,
    add_compute_dtype,
    add_device,
    add_pattern,
    add_saved_format,
    add_text_options,
    command_line,
    count,
    given_pattern,
    using_paddle,
)

EXAMPLE = "pruned --teacher my-model --train_file train.txt --output_dir recovered"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="PRUNED", help="the pruned model's folder or name")
    parser.add_argument("--teacher", required=True, help="the dense original's folder or name")
    parser.add_argument("--train_file", required=True, help=TEXT_FORMATS)
    parser.add_argument("--output_dir", required=True, help="a new folder, or that of a run to resume")
    parser.add_argument("--max_steps", type=count, help="default: one pass over the text")
    add_text_options(parser)
    parser.add_argument(
        "--batch_tokens", type=count, default=1024, help="tokens in a step on each rank (default: 1024)"
    )
    parser.add_argument(
        "--learning_rate", type=_rate, default=0.002, help="relative to each weight's size (default: 0.002)"
    )
    parser.add_argument("--save_steps", type=count, help="default: a fifth of the run, and 500 at most")
    parser.add_argument("--sharding", choices=("stage1", "stage2"), help="split the optimizer over the ranks")
    parser.add_argument("--overwrite_output_dir", action="store_true", help="set an earlier run aside")
    parser.add_argument("--allow_changed_inputs", action="store_true", help="resume with other inputs")
    add_pattern(parser)
    add_device(parser)
    add_compute_dtype(parser)
    add_saved_format(parser)


def run(options: argparse.Namespace) -> int:
    for name in (options.model, options.teacher):
        check_model_name(name)
        if user_path(name).resolve() == user_path(options.output_dir).resolve():
            raise ASPError(f"{options.output_dir} is the folder of {name}. Give another output_dir.")
    check_text(options.train_file, options.encoding)
    ASPConfig.parse(**given_pattern(options))
    with using_paddle(options.device, options.dtype):
        from ..scripting.recovery import recover

        summary = recover(options, given_pattern(options))
    if summary:
        words = options.teacher, options.output_dir, "--text_file", "OTHER_TEXT"
        print(f"{summary}\nNext, see what is still lost: {command_line('compare', *words)}")
    return 0


def _rate(text: str) -> float:
    with suppress(ValueError):
        if 0 < (rate := float(text)) < math.inf:
            return rate
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")
