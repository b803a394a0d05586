"""`compare`: what pruning has cost a model."""

import shlex
from pathlib import Path
from typing import Any

from ..data.text import Text, TextSource
from ..errors import ASPError, printable
from ..metadata import model_metadata, settings_of
from ..models.source import Name, check_model_name
from .common import Result, Words, picture_path, using_paddle, workflow

# Each layer takes a pass of its own, so only the first samples are used, up to about this many tokens.
_LAYER_TOKENS = 1024
_LAYERS_SHOWN, _LAYERS_TO_EXCLUDE = 10, 3
_CONTINUATION = "\nAfter {prompt!r}:\n  dense   {dense!r}\n  pruned  {pruned!r}"


@workflow
def compare(
    dense: Name,
    pruned: Name,
    *,
    text_file: TextSource,
    num_samples: int = 64,
    max_seq_length: int | None = None,
    text_columns: Words | None = None,
    encoding: str | None = None,
    layers: bool = False,
    json: bool = False,
    plot: Name | None = None,
    device: str | None = None,
) -> Result:
    """Show what pruning has cost a model, on text without labels.

    Args:
        dense: The original model's folder or hub name.
        pruned: The pruned model's folder or hub name.
        text_file: Plain text, a table, chats or token ids.
        num_samples: The rows or windows to compare on. Default: 64.
        max_seq_length: The most tokens in a sample. Default: 512, or the model's limit if that is lower.
        text_columns: A table's column of text, or the two columns of a pair. Default: found from the header.
        encoding: The file's encoding, such as gb18030. Default: detected.
        layers: Also find the layers that hurt most.
        json: Print the result as one JSON object.
        plot: A .png, .svg or .pdf file in which to draw each layer's cost.
        device: cpu, gpu or gpu:N. Default: a GPU if there is one.

    Returns:
        The scores of the model's task, such as `kl` and `top1_agreement`, or `cosine` for an embedder.
    """
    check_model_name(dense)
    check_model_name(pruned)
    text, picture = Text(text_file, encoding, text_columns), picture_path(plot)
    with using_paddle(device):
        from tqdm import tqdm

        from ..data.samples import Samples, first_tokens, in_batches
        from ..evaluation.comparison import Comparison, describe, predict
        from ..evaluation.language_model import continuations
        from ..evaluation.sensitivity import layer_costs
        from ..models.config import check_original
        from ..models.offloaded import load_offloaded
        from ..pruning.sparse_model import SparseModel
        from ..tasks import task_of

        model, own_tokenizer = load_offloaded(pruned)
        check_original(dense, model.config, type(model).__name__, own_tokenizer)
        original, tokenizer = load_offloaded(dense)
        if model_metadata(original) and not model_metadata(model):
            raise ASPError(f"{dense} is the pruned model of the two. Give the dense one first.")
        task = task_of(original, tokenizer or own_tokenizer)
        source, comparison = Samples(text, task, max_seq_length), Comparison(task)
        samples = source.take(num_samples)
        for batch in tqdm(in_batches(samples), desc="Comparing", unit=" batches"):
            comparison.add(batch, predict(original, batch), predict(model, batch))
        result = comparison.result()
        if "dense_perplexity" in result:
            result["continuations"] = continuations(
                original, model, task.tokenizer, samples, source.chat_prompts()
            )
        lines = [describe(result), *map(_CONTINUATION.format_map, result.get("continuations", ()))]
        if layers or picture:
            sparse = SparseModel(model, settings_of(model_metadata(model), {}), checks=False)
            costs = layer_costs(original, sparse, task, in_batches(first_tokens(samples, _LAYER_TOKENS)))
            # The option replaces the model's earlier exclusions, so it has to repeat them.
            exclude = [*sparse.settings.exclude, *(layer["glob"] for layer in costs[:_LAYERS_TO_EXCLUDE])]
            result |= {"layers": costs, "exclude": exclude}
            lines += _show_layers(costs, exclude, task.measure, picture)
    return Result("\n".join(lines), json, **result)


def _show_layers(
    costs: list[dict[str, Any]], exclude: list[str], measure: str, picture: Path | None
) -> list[str]:
    title = "KL divergence" if measure == "kl" else "Squared error"
    if picture:
        from .plots import draw_layer_costs

        draw_layer_costs(costs, measure, title, picture)
    if not costs:
        return ["\nNo layer differs between the two models."]
    rows = [f"  {layer[measure]:10.4g}  {printable(layer['name'])}" for layer in costs[:_LAYERS_SHOWN]]
    advice = f"To leave the worst dense, prune again with: --exclude {printable(shlex.join(exclude))}"
    return [f"\n{title} with one layer pruned, worst first:", *rows, advice]
