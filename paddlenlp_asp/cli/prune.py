"""Prune a model without training it, and save it in the format that it came in."""

import argparse
from pathlib import Path
from typing import Any

from ..checkpoint.output_folder import new_folder
from ..config import CALIBRATION_TOKENS, DTYPES, METHODS, ASPConfig
from ..errors import ASPError
from ..metadata import model_metadata, with_defaults_from
from ..models.source import check_model_name
from ..scripting.tokens import check_text
from .common import (
    TEXT_FORMATS,
    add_device,
    add_model,
    add_pattern,
    add_saved_format,
    add_text_options,
    command_line,
    count,
    given_pattern,
    using_paddle,
)

# The dense model's outputs for these wait in host memory while the model is pruned.
_COMPARED_TOKENS = 2048

EXAMPLE = "my-model --calibration_file train.txt --output_dir pruned"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--output_dir", required=True, help="a new or empty folder")
    methods = f"{', '.join(METHODS)} (default: reconstruct). All but magnitude need --calibration_file"
    parser.add_argument("--method", default="reconstruct", help=methods)
    parser.add_argument("--calibration_file", help=TEXT_FORMATS)
    parser.add_argument(
        "--num_samples", type=count, help=f"windows or rows (default: {CALIBRATION_TOKENS:,} tokens' worth)"
    )
    add_text_options(parser)
    add_pattern(parser)
    add_device(parser)
    parser.add_argument("--dtype", choices=DTYPES, help="of the saved weights (default: as stored)")
    add_saved_format(parser)


def run(options: argparse.Namespace) -> int:
    method = ASPConfig.parse(method=options.method).with_method_for(trained=True).method
    given = {"method": method, **given_pattern(options)}
    calibrated = ASPConfig.parse(**given).calibrated
    if calibrated and not options.calibration_file:
        raise ASPError(
            f"{method} needs --calibration_file: some text like that which the model will see. To prune "
            "without text, which loses far more accuracy, pass --method magnitude."
        )
    if options.calibration_file and not calibrated:
        raise ASPError("magnitude does not use --calibration_file: leave one of the two out.")
    check_model_name(options.model)
    if calibrated:
        check_text(options.calibration_file, options.encoding)
    with new_folder(options.output_dir, options.model) as folder, using_paddle(options.device):
        lines = _prune(options, given, folder)
    print(*lines, sep="\n")
    return 0


def _prune(options: argparse.Namespace, given: dict[str, Any], folder: Path) -> list[str]:
    """Prune the model into `folder`, and return the lines to print."""
    from ..evaluation.comparison import Comparison, describe, kept_on_host, predict
    from ..models.offloaded import load_offloaded, save_offloaded
    from ..pruning.prune import calibration_tokens, prune_offloaded
    from ..pruning.sparse_model import SparseModel
    from ..scripting.sample_maker import Sample
    from ..scripting.samples import Samples, first_tokens, in_batches

    text = Samples(options.calibration_file, options.encoding) if options.calibration_file else None
    model, tokenizer = load_offloaded(options.model, options.dtype)
    sparse = SparseModel(model, ASPConfig.parse(**with_defaults_from(model_metadata(model), given)))
    was_dense, length = sparse.dense_weights(), options.max_seq_length
    calibration: list[Sample] = []
    held_out: list[Sample] = []
    if text and was_dense:
        size = options.num_samples or text.count_for(
            tokenizer, model.config, calibration_tokens(sparse), length
        )
        calibration, held_out = text.split(tokenizer, model.config, size, length)
    compared = in_batches(first_tokens(held_out or calibration, _COMPARED_TOKENS))
    dense_outputs = kept_on_host(model, compared)
    prune_offloaded(sparse, calibration)

    outcome = (
        f"Pruned by {given['method']}" if was_dense else f"Left unchanged, being {sparse.pattern} already"
    )
    lines = [str(sparse.report), f"{outcome}, and saved in {options.output_dir}."]
    if compared:
        comparison = Comparison(model)
        for batch, outputs in zip(compared, dense_outputs, strict=True):
            comparison.add(batch, outputs, predict(model, batch))
        kind = "held-out samples" if held_out else "calibration samples, as the file has no others,"
        lines.append(describe(comparison.result(), kind))
    save_offloaded(sparse, tokenizer, options.model, folder, options.dtype, options.format == "paddle")
    return [*lines, _next_step(options, bool(was_dense))]


def _next_step(options: argparse.Namespace, was_dense: bool) -> str:
    output, text = options.output_dir, options.calibration_file or "TEXT"
    if not was_dense:
        return f"Next, check it: {command_line('verify', output)}"
    words = (
        "--teacher",
        options.model,
        "--train_file",
        text,
        "--output_dir",
        f"{output.rstrip('/')}-recovered",
    )
    return f"Next, win back accuracy: {command_line('recover', output, *words)}"
