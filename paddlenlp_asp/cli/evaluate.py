"""Measure the perplexity of a causal language model on a text."""

import argparse
import json

from .common import add_device, add_encoding, add_model, count, using_paddle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--text_file", required=True, help="text, JSON Lines, or a folder of them")
    parser.add_argument("--num_samples", type=count, help="windows to read, from the start (default: all)")
    parser.add_argument(
        "--max_seq_length", type=count, help="tokens in each (default: 512, or the model's most)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_encoding(parser)
    add_device(parser)


def run(options: argparse.Namespace) -> int:
    with using_paddle(options.device, options.dtype):
        from ..scripting.samples import Samples
        from .perplexity import load_language_model, perplexity

        samples = Samples(options.text_file, options.encoding)
        model, tokenizer = load_language_model(options.model, options.dtype)
        result = perplexity(
            model,
            samples.windows(tokenizer, model.config, options.num_samples, options.max_seq_length),
            options.num_samples,
        )
    text = "Perplexity {perplexity:,.2f} over {tokens:,} tokens in {windows:,} windows.".format(**result)
    print(json.dumps(result) if options.json else text)
    return 0
