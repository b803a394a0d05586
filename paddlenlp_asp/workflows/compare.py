"""`compare`: what pruning has cost a model."""

import math
import os
import shlex
from functools import partial
from pathlib import Path
from typing import Any

from ..data.text import Text, TextSource
from ..errors import ASPError, printable
from ..files import user_path
from ..formats.onnx_runtime import require_packages
from ..formats.onnx_weights import onnx_file
from ..metadata import model_metadata, settings_of
from ..models.source import Name, check_model_name
from .common import Result, workflow
from .options import Words, check_label_column, picture_path
from .paddle_state import using_paddle

# Each layer takes a pass of its own, so only the first samples are used, up to about this many tokens.
_LAYER_TOKENS = 1024
_ROWS, _TOKENS = 10_000, 32_768
_LAYERS_SHOWN, _LAYERS_TO_EXCLUDE = 10, 3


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
    graph = onnx_file(user_path(pruned)) if isinstance(pruned, (str, os.PathLike)) else None
    if not graph:
        check_model_name(pruned)
    elif layers or plot:
        raise ASPError("--layers needs the pruned model's checkpoint, and not an ONNX file.")
    if text_file is None and eval_file is None:
        raise ASPError("Give --text_file, which needs no labels, or --eval_file, which has them.")
    check_label_column(label_column, eval_file)
    given = {False: text_file, True: eval_file}
    texts = {
        labelled: Text(file, encoding, text_columns) for labelled, file in given.items() if file is not None
    }
    picture = picture_path(plot)
    with using_paddle(device):
        from ..data.examples import Examples
        from ..data.samples import Samples
        from ..formats.onnx import onnx_runner
        from ..models.config import check_original
        from ..models.offloaded import load_offloaded
        from ..pruning.sparse_model import SparseModel
        from ..scoring.comparison import Comparison, describe, predict
        from ..scoring.scores import answers_of
        from ..scoring.verdict import Results, Verdict, reference_name
        from ..tasks import task_of
        from ..tasks.batches import first_tokens, in_batches, samples_in
        from ..tasks.metrics import Metric
        from .sensitivity import layer_costs

        if graph:
            require_packages("onnxruntime")
            runner, (original, tokenizer) = onnx_runner(graph), load_offloaded(dense)
        else:
            model, own_tokenizer = load_offloaded(pruned)
            check_original(dense, model.config, type(model).__name__, own_tokenizer)
            original, tokenizer = load_offloaded(dense)
            if model_metadata(original) and not model_metadata(model):
                raise ASPError(f"{dense} is the pruned model of the two. Give the dense one first.")
            runner, tokenizer = partial(predict, model), tokenizer or own_tokenizer
        task = task_of(original, tokenizer)
        if task.obstacle():
            raise ASPError(f"{dense} cannot be scored: {task.obstacle()}")
        runners, comparison = (partial(predict, original), runner), Comparison(task)
        metrics = [list[Metric](), list[Metric]()]
        for labelled, text in texts.items():
            tokens = math.inf if num_samples or (labelled and task.reads_sentences) else _TOKENS
            source = Examples(Samples(text, task, max_seq_length), labelled, label_column)
            if not (examples := source.take(num_samples or _ROWS, tokens)):
                raise ASPError(f"{text.name} has no text, or only one token.")
            answers = answers_of(task, examples, *runners, comparison=comparison)
            # The scores by labels come first, and they alone judge the classes.
            metrics = [
                task.metrics(examples, answers[0], own) + [one for one in earlier if not one.is_of_class]
                for own, earlier in zip(answers, metrics, strict=True)
            ]
        before, after = map(partial(Results.with_general_test, task), runners, metrics)
        reference = reference_name(original)
        verdict = Verdict.between(task, before, after, f"{len(examples):,} examples", reference)
        result, samples = comparison.result(), samples_in(examples)
        lines = [describe(result, reference=reference), "", verdict.describe()]
        result |= verdict.to_dict()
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
