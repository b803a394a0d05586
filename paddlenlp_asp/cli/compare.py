"""Show what pruning has cost a model, on text without labels."""

import argparse
import json
import shlex
from typing import Any

from ..config import ASPConfig
from ..errors import ASPError, printable
from ..metadata import model_metadata, with_defaults_from
from ..models.source import check_model_name
from ..scripting.tokens import check_text
from .common import TEXT_FORMATS, add_device, add_text_options, count, picture_path, using_paddle

# Each layer takes a pass of its own, so only the first samples are used, up to about this many tokens.
_LAYER_TOKENS = 1024
_LAYERS_SHOWN = 10
_LAYERS_TO_EXCLUDE = 3

EXAMPLE = "my-model recovered --text_file test.txt --layers"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dense", metavar="DENSE", help="the original model's folder or name")
    parser.add_argument("pruned", metavar="PRUNED", help="the pruned model's folder or name")
    parser.add_argument("--text_file", required=True, help=TEXT_FORMATS)
    parser.add_argument("--num_samples", type=count, default=64, help="windows or rows (default: 64)")
    add_text_options(parser)
    parser.add_argument("--layers", action="store_true", help="also find the layers that hurt most")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--plot", metavar="FILE", help="draw each layer's cost, as .png, .svg or .pdf")
    add_device(parser)


def run(options: argparse.Namespace) -> int:
    check_model_name(options.dense)
    check_model_name(options.pruned)
    check_text(options.text_file, options.encoding)
    picture = picture_path(options.plot)
    with using_paddle(options.device):
        result = _compare(options)
        from ..evaluation.comparison import describe

    lines = [describe(result), *_continuation_lines(result), *_layer_lines(result)]
    print(json.dumps(result) if options.json else "\n".join(lines))
    if picture:
        from .plot import draw_layer_costs

        draw_layer_costs(result["layers"], *_measure(result), picture)
    return 0


def _compare(options: argparse.Namespace) -> dict[str, Any]:
    from tqdm import tqdm

    from ..evaluation.comparison import Comparison, predict
    from ..evaluation.continuations import continuations
    from ..evaluation.sensitivity import layer_costs
    from ..models.config import check_twins, is_causal
    from ..models.offloaded import load_offloaded
    from ..pruning.sparse_model import SparseModel
    from ..scripting.samples import Samples, first_tokens, in_batches

    text = Samples(options.text_file, options.encoding)
    check_twins(options.dense, options.pruned)
    (dense, tokenizer), (pruned, own_tokenizer) = map(load_offloaded, (options.dense, options.pruned))
    if model_metadata(dense) and not model_metadata(pruned):
        raise ASPError(f"{options.dense} is the pruned model of the two. Give the dense one first.")
    tokenizer = own_tokenizer if tokenizer is None else tokenizer
    samples = text.take(tokenizer, dense.config, options.num_samples, options.max_seq_length)
    batches, comparison = in_batches(samples), Comparison(dense)
    for batch in tqdm(batches, desc="Comparing", unit=" batches"):
        comparison.add(batch, predict(dense, batch), predict(pruned, batch))
    result = comparison.result()
    if is_causal(dense):
        prompts = text.chat_prompts(tokenizer, dense.config)
        result["continuations"] = continuations(dense, pruned, tokenizer, samples, prompts)
    if options.layers or options.plot:
        if dense.state_dict().keys() != pruned.state_dict().keys():
            raise ASPError("--layers needs models with the same weights, and only one has fused layers.")
        settings = ASPConfig.parse(**with_defaults_from(model_metadata(pruned), {}))
        few = in_batches(first_tokens(samples, _LAYER_TOKENS))
        result["layers"] = layer_costs(dense, SparseModel(pruned, settings, checks=False), few)
        worst = (layer["glob"] for layer in result["layers"][:_LAYERS_TO_EXCLUDE])
        # The option replaces the model's earlier exclusions.
        result["exclude"] = [*settings.exclude, *worst]
    return result


def _measure(result: dict[str, Any]) -> tuple[str, str]:
    """Return the key of the distance in `result`, and its name."""
    return ("kl", "KL divergence") if "kl" in result else ("squared_error", "Squared error")


def _continuation_lines(result: dict[str, Any]) -> list[str]:
    return [
        "\n  ".join(
            [f"\nAfter {texts['prompt']!r}:", f"dense   {texts['dense']!r}", f"pruned  {texts['pruned']!r}"]
        )
        for texts in result.get("continuations", ())
    ]


def _layer_lines(result: dict[str, Any]) -> list[str]:
    if "layers" not in result:
        return []
    if not (layers := result["layers"]):
        return ["\nNo layer differs between the two models."]
    measure, title = _measure(result)
    rows = [f"  {layer[measure]:10.4g}  {printable(layer['name'])}" for layer in layers[:_LAYERS_SHOWN]]
    globs = shlex.join(result["exclude"])
    advice = f"To leave the worst dense, prune again with: --exclude {printable(globs)}"
    return [f"\n{title} with one layer pruned, worst first:", *rows, advice]
