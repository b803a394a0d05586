"""Prune a model without training it, and save it as a PaddleNLP checkpoint."""

import argparse

from ..checkpoint.output_folder import new_folder
from ..config import METHODS, ASPConfig
from ..errors import ASPError
from ..metadata import model_metadata, with_defaults_from
from ..models.chat_files import copy_chat_files
from ..models.source import check_model_name
from ..scripting.tokens import check_text
from .common import add_device, add_model, add_pattern, add_text_options, count, given_pattern, using_paddle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--output_dir", required=True, help="a new or empty folder")
    methods = f"{', '.join(METHODS)} (default: reconstruct with a calibration file, else magnitude)"
    parser.add_argument("--method", help=methods)
    parser.add_argument("--calibration_file", help="text, JSON Lines, token ids, or a CSV or TSV table")
    parser.add_argument("--num_samples", type=count, default=128, help="windows or rows (default: 128)")
    add_text_options(parser)
    add_pattern(parser)
    add_device(parser)


def run(options: argparse.Namespace) -> int:
    method = options.method or ("reconstruct" if options.calibration_file else "magnitude")
    given = {"method": method, **given_pattern(options)}
    calibrated = ASPConfig.parse(**given).calibrated
    if calibrated and not options.calibration_file:
        raise ASPError(f"{method} needs --calibration_file: some text like that which the model will see.")
    if options.calibration_file and not calibrated:
        raise ASPError("magnitude does not use --calibration_file: leave one of the two out.")
    check_model_name(options.model)
    if calibrated:
        check_text(options.calibration_file, options.encoding)
    with new_folder(options.output_dir, options.model) as folder, using_paddle(options.device, options.dtype):
        from ..models.pretrained import load_pretrained, save_pretrained
        from ..pruning.prune import prune_model
        from ..pruning.sparse_model import SparseModel
        from ..scripting.samples import Samples

        samples = Samples(options.calibration_file, options.encoding) if calibrated else None
        model, tokenizer = load_pretrained(options.model, dtype=options.dtype)
        sizes = options.num_samples, options.max_seq_length
        batches = samples.batches(tokenizer, model.config, *sizes) if samples else None
        settings = ASPConfig.parse(**(given := with_defaults_from(model_metadata(model), given)))
        dense = SparseModel(model, settings).dense_weights()
        report = prune_model(model, calibration=batches, **given)
        save_pretrained(model, tokenizer, folder)
        copy_chat_files(options.model, folder, generation=model.can_generate())
    outcome = f"Pruned by {method}" if dense else f"Left unchanged, being {settings.pattern} already"
    print(f"{report}\n{outcome}, and saved in {options.output_dir}.")
    return 0
