"""Write a sparse model for another runtime, as dense weights with zeros."""

import argparse

from ..checkpoint.output_folder import new_folder
from ..config import DTYPES, ASPConfig
from ..models.source import check_model_name
from .common import add_model, add_pattern, given_pattern, using_paddle

EXAMPLE = "recovered --format hf --dtype float16 --output_dir exported"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    runtimes = "for transformers, ONNX runtimes or Paddle Inference"
    parser.add_argument("--format", required=True, choices=("hf", "onnx", "inference"), help=runtimes)
    parser.add_argument("--output_dir", required=True, help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=DTYPES, help="sparse kernels need a 16-bit one (default: as stored)"
    )
    parser.add_argument("--allow_dense", action="store_true", help="export a model that lacks the pattern")
    parser.add_argument("--adapter", metavar="FOLDER", help="a LoRA adapter to merge into the model first")
    add_pattern(parser)


def run(options: argparse.Namespace) -> int:
    check_model_name(options.model)
    ASPConfig.parse(**given_pattern(options))
    with new_folder(options.output_dir, options.model) as folder, using_paddle():
        from ..export.model import Request, export

        given = options.dtype, given_pattern(options), options.allow_dense, options.adapter
        summary = export(Request(options.model, options.format, *given), folder)
    print(f"Exported {summary}, to {options.output_dir}.")
    return 0
