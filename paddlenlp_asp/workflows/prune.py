"""`prune`: from a dense model to a sparse one, without training."""

import math
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from ..config import ASPConfig
from ..data.text import Text, TextSource
from ..errors import ASPError
from ..files import user_path
from ..metadata import model_metadata, settings_of
from ..models.source import Name, check_model_name, digest_of_model
from ..storage.digest import digest_of_arrays
from ..storage.journal import Journal
from ..storage.output_folder import new_folder
from .common import Result, command_line, workflow
from .options import Dtype, Words, explicit_settings
from .paddle_state import using_paddle

# The dense model's outputs for these wait in host memory while the model is pruned.
_COMPARED_TOKENS = 2048


@workflow
def prune(
    model: Name,
    *,
    output_dir: Name,
    method: str = "reconstruct",
    calibration_file: TextSource | Text | None = None,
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
        method: reconstruct (the default), sparsegpt, wanda, or magnitude, which alone needs no text.
        calibration_file: Text like that which the model will see: plain text, a table, chats or token ids.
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
        `compare`, on held-out text.
    """
    method = ASPConfig.parse(method=method).with_method_for(trained=True).method
    settings = explicit_settings(
        pattern=pattern, mask_algo=mask_algo, include=include, exclude=exclude, method=method
    )
    if method != "magnitude" and calibration_file is None:
        raise ASPError(
            f"{method} needs --calibration_file: some text like that which the model will see. To prune "
            "without text, which loses far more accuracy, pass --method magnitude."
        )
    if method == "magnitude" and calibration_file is not None:
        raise ASPError("magnitude does not use --calibration_file: leave one of the two out.")
    check_model_name(model)
    text = None if calibration_file is None else Text.of(calibration_file, encoding, text_columns)
    final = user_path(output_dir).resolve()
    finished_blocks = final.parent / f".{final.name}.blocks"
    with new_folder(output_dir, model) as folder, using_paddle(device):
        from ..data.examples import Examples
        from ..data.samples import Samples
        from ..models.offloaded import load_offloaded, save_in_source_format
        from ..pruning.prune import calibration_tokens, prune_offloaded
        from ..pruning.sparse_model import SparseModel
        from ..runtime.tensors import host_copy
        from ..scoring.comparison import NOT_HELD_OUT, Comparison, describe, predict
        from ..scoring.verdict import DENSE, GIVEN, Reference
        from ..tasks import task_of
        from ..tasks.batches import first_tokens, in_batches

        network, tokenizer = load_offloaded(model, dtype)
        sparse = SparseModel(network, settings_of(model_metadata(network), settings))
        was_dense, task = bool(sparse.dense_weights()), task_of(network, tokenizer)
        source = Samples(text, task, max_seq_length) if text and was_dense else None
        tokens = math.inf if num_samples else calibration_tokens(sparse)
        samples, held_out = source.split(num_samples, tokens) if source else ([], [])
        batches = in_batches(first_tokens(held_out or samples, _COMPARED_TOKENS))
        dense_outputs = [list(map(host_copy, predict(network, batch))) for batch in batches]
        examples = Examples(source).held_out() if source else []
        reference = Reference(task, examples, partial(predict, network), DENSE if was_dense else GIVEN)
        inputs = [network.config.to_json_string(), repr(sparse.settings), dtype, digest_of_model(model)]
        inputs.append(digest_of_arrays(values for sample in samples for values in sample.values()))
        prune_offloaded(sparse, samples, Journal(finished_blocks, inputs))
        comparison = Comparison(task)
        for batch, outputs in zip(batches, dense_outputs, strict=True):
            comparison.add(batch, outputs, predict(network, batch))
        scores = comparison.result() if batches else {}
        verdict = reference.verdict(partial(predict, network))[0]
        verdict.save(folder)
        save_in_source_format(sparse, tokenizer, folder, dtype, format == "paddle")
    shutil.rmtree(finished_blocks, ignore_errors=True)

    outcome = f"Pruned by {method}" if was_dense else f"Left unchanged, being {sparse.pattern} already"
    lines = [str(sparse.report), f"{outcome}, and saved in {output_dir}."]
    if scores and not task.obstacle():
        lines.append(describe(scores, "held-out samples" if held_out else NOT_HELD_OUT))
    file = calibration_file if isinstance(calibration_file, (str, os.PathLike)) else "TEXT"
    words = ["--teacher", model, "--train_file", file, "--output_dir", f"{Path(output_dir)}-recovered"]
    reading = {"text_columns": text_columns, "encoding": encoding, "max_seq_length": max_seq_length}
    for name, value in reading.items():
        words += [f"--{name}", *np.ravel(value).tolist()] if value else []
    recover, verify = command_line("recover", output_dir, *words), command_line("verify", output_dir)
    next_step = f"Next, win back accuracy: {recover}" if was_dense else f"Next, check it: {verify}"
    values = scores | verdict.to_dict() | {"output_dir": str(output_dir), "pruned": sparse.report.pruned}
    return Result(verdict.ending(lines, next_step), **values)
