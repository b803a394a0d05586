"""Write a sparse model for another runtime, as dense weights with zeros."""

import argparse

from ..checkpoint.output_folder import new_folder
from ..config import DTYPES, ASPConfig
from ..models.source import check_model_name
from .common import add_model, add_pattern, given_pattern, using_paddle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    runtimes = "for transformers, ONNX runtimes or Paddle Inference"
    parser.add_argument("--format", required=True, choices=("hf", "onnx", "inference"), help=runtimes)
    parser.add_argument("--output_dir", required=True, help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=DTYPES, help="sparse kernels need a 16-bit one (default: as stored)"
    )
    parser.add_argument("--allow_dense", action="store_true", help="export a model that lacks the pattern")
    add_pattern(parser)


def run(options: argparse.Namespace) -> int:
    check_model_name(options.model)
    ASPConfig.parse(**given_pattern(options))
    with new_folder(options.output_dir, options.model) as folder, using_paddle():
        from ..export.model import export
        from ..models.offloaded import stored_dtype

        dtype = options.dtype or stored_dtype(options.model)
        if not options.dtype and (options.format, dtype) == ("onnx", "bfloat16"):
            # ONNX runtimes lack bfloat16 kernels, and only float32 holds all of its values.
            dtype = "float32"
        summary = export(
            options.model, folder, options.format, dtype, given_pattern(options), options.allow_dense
        )
    print(f"Exported {summary} to {options.output_dir}, as {options.format} in {dtype}.")
    return 0
