"""Prune a model without training it, and save it as a PaddleNLP checkpoint."""

import argparse

from ..checkpoint.chat_files import copy_chat_files
from ..checkpoint.publishing import new_folder
from ..errors import ASPError
from ..pruning.settings import METHODS, Settings, over
from .common import add_device, add_model, add_pattern, count, given_pattern, using_paddle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--output_dir", required=True, help="a new or empty folder")
    parser.add_argument(
        "--method",
        help=f"{', '.join(METHODS)} (default: reconstruct with a calibration file, else magnitude)",
    )
    parser.add_argument(
        "--calibration_file", help="text, JSON Lines or a folder of them, or a CSV or TSV table"
    )
    parser.add_argument(
        "--num_samples", type=count, default=128, help="windows or rows to calibrate on (default: 128)"
    )
    parser.add_argument(
        "--max_seq_length", type=count, help="tokens in each (default: 512, or the model's most)"
    )
    add_pattern(parser)
    add_device(parser)


def run(options: argparse.Namespace) -> int:
    method = options.method or ("reconstruct" if options.calibration_file else "magnitude")
    given = {"method": method, **given_pattern(options)}
    calibrated = Settings.parse(**given).calibrated
    if calibrated and not options.calibration_file:
        raise ASPError(f"{method} needs --calibration_file: some text like that which the model will see.")
    if options.calibration_file and not calibrated:
        raise ASPError("magnitude does not use --calibration_file: leave one of the two out.")
    with new_folder(options.output_dir, options.model) as folder, using_paddle(options.device, options.dtype):
        from ..checkpoint.pretrained import load_pretrained, save_pretrained
        from ..inputs.samples import Samples
        from ..pruning.prune import prune_model, without_pattern
        from ..pruning.record import recorded_in_model
        from ..pruning.selection import select

        samples = Samples(options.calibration_file) if calibrated else None
        model, tokenizer = load_pretrained(options.model, dtype=options.dtype)
        batches = samples and samples.batches(
            tokenizer, model.config, options.num_samples, options.max_seq_length
        )
        settings = Settings.parse(**(given := over(recorded_in_model(model), given)))
        dense = without_pattern(select(model, settings), settings.pattern)
        outcome = (
            f"Pruned by {method}"
            if dense
            else f"The weights were {settings.pattern} already: left as they were"
        )
        report = prune_model(model, calibration=batches, **given)
        save_pretrained(model, tokenizer, folder)
        copy_chat_files(options.model, folder, generation=model.can_generate())
    print(f"{report}\n{outcome}, and saved in {options.output_dir}.")
    return 0
