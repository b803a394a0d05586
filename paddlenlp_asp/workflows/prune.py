"""`prune`: from a dense model to a sparse one, without training."""

import math
import os
import shutil
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from ..config import ASPConfig
from ..data.text import TextSource
from ..errors import ASPError
from ..files import Json, user_path
from ..metadata import model_metadata, settings_of
from ..models.source import Name, check_model_name, digest_of_model
from ..storage.digest import digest_of_samples
from ..storage.journal import Journal
from ..storage.output_folder import new_folder
from .common import Result, command_line, workflow
from .options import Dtype, Words, explicit_settings, optional_text
from .paddle_state import is_first_rank, join_ranks, using_paddle

# The dense model's outputs for these wait in host memory while the model is pruned.
_COMPARED_TOKENS = 2048


@workflow
def prune(
    model: Name,
    *,
    output_dir: Name,
    method: str = "reconstruct",
    calibration_file: TextSource | None = None,
    num_samples: int | None = None,
    max_seq_length: int | None = None,
    text_columns: Words | None = None,
    encoding: str | None = None,
    pattern: str | None = None,
    mask_algo: str | None = None,
    include: Words | None = None,
    exclude: Words | None = None,
    device: str | None = None,
    dtype: Dtype | None = None,
    format: Literal["paddle"] | None = None,
) -> Result:
    """Prune a model without training it, and save it in the format that it came in.

    Args:
        model: The folder or the hub name of a PaddleNLP or Hugging Face model.
        output_dir: A new or empty folder. A run that was stopped goes on from its last finished block.
        method: reconstruct (the default), sparsegpt, wanda, or magnitude, which uses no text.
        calibration_file: Text like that which the model will see: plain text, a table, chats or token ids.
            A language model needs none, because it writes its own.
        num_samples: The rows or windows to calibrate on. Default: as many as have about 24,576 tokens.
        max_seq_length: The most tokens in a sample. Default: 512, or the model's limit if that is lower.
        text_columns: A table's column of text, or the two columns of a pair. Default: found from the header.
        encoding: The file's encoding, such as gb18030. Default: detected.
        pattern: N weights kept of every M. Default: the model's own, or else 2:4.
        mask_algo: mask_1d, or for transposable masks mask_2d_greedy or mask_2d_best.
        include: Globs of weights to prune besides the default ones. Default: the model's own.
        exclude: Globs of weights to leave dense. Default: the model's own.
        device: cpu, gpu or gpu:N. Default: a GPU if there is one.
        dtype: The type of the saved weights. Default: as stored.
        format: paddle saves the model for PaddleNLP. Default: as the model came.

    Returns:
        The `output_dir`, the names of the `pruned` weights, and the `verdict` and the other keys of
        `compare`, on held-out text. Under Paddle's launcher, only the first rank gets these.
    """
    method = ASPConfig.parse(method=method).with_method_for(trained=True).method
    settings = explicit_settings(
        pattern=pattern,
        mask_algo=mask_algo,
        include=include,
        exclude=exclude,
        method=method,
        calibration_samples=num_samples,
    )
    if method == "magnitude" and calibration_file is not None:
        raise ASPError("magnitude does not use --calibration_file: leave one of the two out.")
    check_model_name(model)
    text = optional_text(calibration_file, encoding, text_columns)
    final = user_path(output_dir).resolve()
    finished_blocks = final.parent / f".{final.name}.blocks"
    writing = new_folder(output_dir, model) if is_first_rank() else nullcontext(final)
    with writing as folder, using_paddle(device):
        from ..data.examples import Examples
        from ..data.samples import Samples
        from ..models.offloaded import load_offloaded, save_in_source_format
        from ..pruning.prune import calibration_tokens, prune_offloaded
        from ..pruning.sparse_model import SparseModel
        from ..runtime.ranks import wait_for_first_rank
        from ..runtime.tensors import host_copy
        from ..scoring.comparison import NOT_HELD_OUT, Comparison, describe, predict
        from ..scoring.verdict import DENSE, GIVEN, Reference
        from ..tasks import task_of
        from ..tasks.batches import first_tokens, in_batches
        from ..tasks.own_text import OwnText
        from ..tasks.sample_maker import Sample
        from .own_text import text_in_place_of

        join_ranks()
        network, tokenizer = load_offloaded(model, dtype)
        sparse = SparseModel(network, settings_of(model_metadata(network), settings))
        was_dense = bool(sparse.dense_weights())
        task = task_of(network, tokenizer)
        own_text = OwnText(network, task, finished_blocks)
        if not text and was_dense and sparse.settings.calibrated:
            text = text_in_place_of("--calibration_file", own_text)
        samples: list[Sample] = []
        held_out: list[Sample] = []
        examples = []
        if text and was_dense:
            source = Samples(text, task, max_seq_length)
            tokens = math.inf if num_samples else calibration_tokens(sparse)
            samples, held_out = source.split(num_samples, tokens)
            examples = Examples(source).held_out()

        # Pruning changes the model in place, so the dense one is measured first. The distances need its
        # whole outputs, and so take a few samples. The verdict needs only its answers, and takes many.
        run = partial(predict, network)
        batches = in_batches(first_tokens(held_out or samples, _COMPARED_TOKENS))
        dense_outputs = [list(map(host_copy, run(batch))) for batch in batches]
        reference = Reference(task, examples, run, DENSE if was_dense else GIVEN)

        inputs = [
            network.config.to_json_string(),
            repr(sparse.settings),
            dtype,
            digest_of_model(model),
            digest_of_samples(samples),
        ]
        prune_offloaded(sparse, samples, Journal(finished_blocks, inputs), own_text.samples)
        if not is_first_rank():
            return wait_for_first_rank(Result())

        comparison = Comparison(task)
        for batch, outputs in zip(batches, dense_outputs, strict=True):
            comparison.add(batch, outputs, run(batch))
        distances = comparison.result() if batches else {}
        verdict = reference.verdict(run)
        verdict.save(folder)
        save_in_source_format(sparse, tokenizer, folder, dtype, as_paddle=format == "paddle")
    shutil.rmtree(finished_blocks, ignore_errors=True)
    wait_for_first_rank(Result())

    if was_dense:
        outcome = f"Pruned by {method}"
        reading = {"text_columns": text_columns, "encoding": encoding, "max_seq_length": max_seq_length}
        recover = _recover_command(model, output_dir, calibration_file if text else "TEXT", reading)
        next_step = f"Next, win back accuracy: {recover}"
    else:
        outcome = f"Left unchanged, being {sparse.pattern} already"
        next_step = f"Next, check it: {command_line('verify', output_dir)}"
    lines = [str(sparse.report), f"{outcome}, and saved in {output_dir}."]
    if distances and not task.obstacle():
        lines.append(describe(distances, "held-out samples" if held_out else NOT_HELD_OUT))
    # The names of the weights take the key `pruned` from the verdict's main score, which `scores` has too.
    values = distances | verdict.to_dict() | {"output_dir": str(output_dir), "pruned": sparse.report.pruned}
    return Result(verdict.ending(lines, next_step), **values)


def _recover_command(dense: Name, pruned: Name, text: object, reading: Json) -> str:
    """Return the command that recovers the `pruned` model, with the same options for `reading` its text."""
    words: list[object] = ["--teacher", dense]
    if text is not None:
        words += ["--train_file", text if isinstance(text, (str, os.PathLike)) else "TEXT"]
    words += ["--output_dir", f"{Path(pruned)}-recovered"]
    for name, value in reading.items():
        if value:
            words += [f"--{name}", *np.ravel(value)]
    return command_line("recover", pruned, *words)
