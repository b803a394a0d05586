"""`compare`: what pruning has cost a model."""

import math
import os
import shlex
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..data.text import Text, TextSource
from ..errors import ASPError, printable
from ..files import Json, user_path
from ..formats.onnx_runtime import require_packages
from ..formats.onnx_weights import onnx_file
from ..metadata import model_metadata, settings_of
from ..models.source import Name, check_model_name
from .common import Result, workflow
from .options import Words, check_label_column, picture_path
from .paddle_state import using_paddle

if TYPE_CHECKING:
    from ..tasks.metrics import Metric

# Each layer takes a pass of its own, so only the first samples are used, up to about this many tokens.
_LAYER_TOKENS = 1024
_ROWS = 10_000
_TOKENS = 32_768
_LAYERS_SHOWN = 10
_LAYERS_TO_EXCLUDE = 3


@workflow
def compare(
    dense: Name,
    pruned: Name,
    *,
    text_file: TextSource | None = None,
    eval_file: TextSource | None = None,
    num_samples: int | None = None,
    max_seq_length: int | None = None,
    text_columns: Words | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    layers: bool = False,
    json: bool = False,
    plot: Name | None = None,
    device: str | None = None,
) -> Result:
    """Show what pruning has cost a model, in the scores of its own task.

    Args:
        dense: The original model's folder or hub name.
        pruned: The pruned model's folder or hub name, or its ONNX file.
        text_file: Plain text, a table, chats or token ids. The loss by labels is estimated from it.
        eval_file: A table or a CoNLL file with labels, or for an embedder pairs of a query and its passage.
        num_samples: The rows or windows to compare on. Default: 32,768 tokens, or 10,000 rows with labels.
        max_seq_length: The most tokens in a sample. Default: 512, or the model's limit if that is lower.
        text_columns: A table's column of text, or the two columns of a pair. Default: found from the header.
        label_column: The column of labels in eval_file. Default: found from the header.
        encoding: The file's encoding, such as gb18030. Default: detected.
        layers: Also find the layers that hurt most.
        json: Print the result as one JSON object.
        plot: A .png, .svg or .pdf file in which to draw each layer's cost.
        device: cpu, gpu or gpu:N. Default: a GPU if there is one.

    Returns:
        The `verdict`, the `scores` of the model's task, the main one's `metric`, `dense`, `pruned`, `loss`
        and `loss_interval`, and distances such as `kl` and `top1_agreement`, or `cosine` for an embedder.
    """
    check_model_name(dense)
    graph = None
    if isinstance(pruned, (str, os.PathLike)):
        graph = onnx_file(user_path(pruned))
    if not graph:
        check_model_name(pruned)
    elif layers or plot:
        raise ASPError("--layers needs the pruned model's checkpoint, and not an ONNX file.")
    if text_file is None and eval_file is None:
        raise ASPError("Give --text_file, which needs no labels, or --eval_file, which has them.")
    check_label_column(label_column, eval_file)
    texts = [
        (Text(file, encoding, text_columns), has_labels)
        for file, has_labels in [(text_file, False), (eval_file, True)]
        if file is not None
    ]
    picture = picture_path(plot)
    with using_paddle(device):
        from ..data.examples import Examples
        from ..data.samples import Samples
        from ..formats.onnx import onnx_runner
        from ..models.config import check_original
        from ..models.offloaded import load_offloaded
        from ..runtime.offload import keep_on_device
        from ..scoring.comparison import Comparison, describe, predict
        from ..scoring.scores import answers_of
        from ..scoring.verdict import Results, Verdict, reference_name
        from ..tasks import task_of
        from ..tasks.batches import first_tokens, samples_in
        from .sensitivity import layer_costs

        if graph:
            require_packages("onnxruntime")
            run_pruned = onnx_runner(graph)
            original, tokenizer = load_offloaded(dense)
            keep_on_device([original])
        else:
            model, pruned_tokenizer = load_offloaded(pruned)
            check_original(dense, model.config, type(model).__name__, pruned_tokenizer)
            original, tokenizer = load_offloaded(dense)
            if model_metadata(original) and not model_metadata(model):
                raise ASPError(f"{dense} is the pruned model of the two. Give the dense one first.")
            keep_on_device([original, model])
            run_pruned = partial(predict, model)
            tokenizer = tokenizer or pruned_tokenizer
        run_dense = partial(predict, original)
        task = task_of(original, tokenizer)
        if task.obstacle():
            raise ASPError(f"{dense} cannot be scored: {task.obstacle()}")

        comparison = Comparison(task)
        dense_metrics: list[Metric] = []
        pruned_metrics: list[Metric] = []
        for text, has_labels in texts:
            tokens = math.inf if num_samples or (has_labels and task.reads_sentences) else _TOKENS
            source = Examples(Samples(text, task, max_seq_length), has_labels, label_column)
            examples = source.take(num_samples or _ROWS, tokens)
            if not examples:
                raise ASPError(f"{text.name} has no text, or only one token.")
            wanted, found = answers_of(task, examples, run_dense, run_pruned, comparison=comparison)
            # The scores by labels come first, and they alone judge the classes.
            dense_metrics = task.metrics(examples, wanted, wanted) + _without_classes(dense_metrics)
            pruned_metrics = task.metrics(examples, wanted, found) + _without_classes(pruned_metrics)
        before = Results.with_general_test(task, run_dense, dense_metrics)
        after = Results.with_general_test(task, run_pruned, pruned_metrics)
        reference = reference_name(original)
        verdict = Verdict.between(task, before, after, f"{len(examples):,} examples", reference)
        result = comparison.result()
        lines = [describe(result, reference=reference), "", verdict.describe()]
        result |= verdict.to_dict()

        if layers or picture:
            costs = layer_costs(original, model, task, first_tokens(samples_in(examples), _LAYER_TOKENS))
            # The option replaces the model's earlier exclusions, so it has to repeat them.
            exclude = list(settings_of(model_metadata(model), {}).exclude)
            exclude += [layer["glob"] for layer in costs[:_LAYERS_TO_EXCLUDE]]
            result |= {"layers": costs, "exclude": exclude}
            lines += _show_layers(costs, exclude, task.measure, picture)
    return Result("\n".join(lines), json, **result)


def _without_classes(metrics: list["Metric"]) -> list["Metric"]:
    return [metric for metric in metrics if not metric.is_of_class]


def _show_layers(costs: list[Json], exclude: list[str], measure: str, picture: Path | None) -> list[str]:
    """Return the lines about the layers that hurt most, and draw the `picture` if there is one."""
    title = "KL divergence" if measure == "kl" else "Squared error"
    if picture:
        from .plots import draw_layer_costs

        draw_layer_costs(costs, measure, title, picture)
    if not costs:
        return ["\nNo layer differs between the two models."]
    rows = [f"  {layer[measure]:10.4g}  {printable(layer['name'])}" for layer in costs[:_LAYERS_SHOWN]]
    advice = f"To leave the worst dense, prune again with: --exclude {printable(shlex.join(exclude))}"
    return [f"\n{title} with one layer pruned, worst first:", *rows, advice]
