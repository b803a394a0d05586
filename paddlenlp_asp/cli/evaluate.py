"""Measure the perplexity of a causal language model on a text."""

import argparse
import json

from ..models.source import check_model_name
from ..scripting.tokens import check_text
from .common import (
    TEXT_FORMATS,
    add_compute_dtype,
    add_device,
    add_model,
    add_text_options,
    count,
    using_paddle,
)

EXAMPLE = "recovered --text_file test.txt --num_samples 16"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--text_file", required=True, help=TEXT_FORMATS)
    parser.add_argument("--num_samples", type=count, help="windows to read, from the start (default: all)")
    add_text_options(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_device(parser)
    add_compute_dtype(parser)


def run(options: argparse.Namespace) -> int:
    check_model_name(options.model)
    check_text(options.text_file, options.encoding)
    with using_paddle(options.device, options.dtype):
        from ..evaluation.perplexity import load_language_model, perplexity
        from ..scripting.samples import Samples

        samples = Samples(options.text_file, options.encoding)
        model, tokenizer = load_language_model(options.model, options.dtype)
        windows = samples.windows(tokenizer, model.config, options.num_samples, options.max_seq_length)
        result = perplexity(model, windows, options.num_samples)
    text = "Perplexity {perplexity:,.2f} over {tokens:,} tokens in {windows:,} windows.".format(**result)
    print(json.dumps(result) if options.json else text)
    return 0
