"""Write a sparse model for another runtime, as dense weights with zeros."""

import argparse
import sys

from ..checkpoint.output_folder import new_folder
from ..config import DTYPES, ASPConfig
from ..errors import ASPError
from ..models.source import check_model_name
from ..scripting.tokens import check_text
from .common import TEXT_FORMATS, add_model, add_pattern, add_text_options, count, given_pattern, using_paddle

_DEFAULT_SAMPLES = 512
_FOR_QUANTIZING = ("calibration_file", "num_samples", "max_seq_length", "encoding")

EXAMPLE = "recovered --format onnx --quantize int8 --calibration_file train.txt --output_dir exported"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    runtimes = "for transformers, ONNX runtimes or Paddle Inference"
    parser.add_argument("--format", required=True, choices=("hf", "onnx", "inference"), help=runtimes)
    parser.add_argument("--output_dir", required=True, help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=DTYPES, help="sparse kernels need 16 bits, or --quantize (default: as stored)"
    )
    parser.add_argument("--allow_dense", action="store_true", help="export a model that lacks the pattern")
    parser.add_argument("--adapter", metavar="FOLDER", help="a LoRA adapter to merge into the model first")
    parser.add_argument("--quantize", choices=("int8",), help="for onnx: INT8 weights and activations")
    parser.add_argument("--calibration_file", help=f"for --quantize: {TEXT_FORMATS}")
    parser.add_argument("--num_samples", type=count, help=f"lines or rows (default: {_DEFAULT_SAMPLES})")
    add_text_options(parser)
    add_pattern(parser)


def run(options: argparse.Namespace) -> int:
    check_model_name(options.model)
    ASPConfig.parse(**given_pattern(options))
    _check_quantization(options)
    with new_folder(options.output_dir, options.model) as folder, using_paddle():
        from ..export.model import REJECTED, Calibration, Request, export
        from ..scripting.samples import Samples

        int8 = None
        if options.quantize:
            text = Samples(options.calibration_file, options.encoding)
            int8 = Calibration(text, options.num_samples or _DEFAULT_SAMPLES, options.max_seq_length)
        given = options.dtype, given_pattern(options), options.allow_dense, options.adapter, int8
        exported = export(Request(options.model, options.format, *given), folder)
    if not exported.is_poor:
        print(f"Exported {exported.summary}, to {options.output_dir}.")
    if exported.report:
        print(exported.report, flush=True)
    if exported.is_poor:
        print(
            f"error: The INT8 model agrees poorly with the float32 one, so {options.output_dir} has it only "
            f"as {REJECTED}. Calibrate on more text like that which it will see, or export with --dtype "
            "float16 and without --quantize.",
            file=sys.stderr,
        )
    return int(exported.is_poor)


def _check_quantization(options: argparse.Namespace) -> None:
    if not options.quantize:
        if unused := [name for name in _FOR_QUANTIZING if getattr(options, name) is not None]:
            raise ASPError(f"--{unused[0]} is only for --quantize int8.")
        return
    if options.format != "onnx":
        raise ASPError(f"--quantize needs --format onnx, not {options.format}.")
    if options.dtype not in (None, "float32"):
        raise ASPError(f"With --quantize, what is not INT8 is float32: leave out --dtype {options.dtype}.")
    if not options.calibration_file:
        raise ASPError("--quantize needs --calibration_file: some text like that which the model will see.")
    check_text(options.calibration_file, options.encoding)
