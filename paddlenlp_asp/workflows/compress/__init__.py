"""`compress`: from a dense model to a file to ship, within a budget for the loss."""

from typing import Literal

from ...data.text import TextSource
from ...errors import ASPError, naming_write_errors
from ...files import user_path
from ...models.source import Name, check_model_name
from ...storage.output_folder import locked
from ..common import Result, workflow
from ..options import Target, Words, check_label_column, optional_text
from ..paddle_state import is_first_rank, join_ranks, using_paddle
from .earlier_run import check_output_dir, finished_report


@workflow
def compress(
    model: Name,
    *,
    text_file: TextSource | None = None,
    output_dir: Name,
    max_loss: float | None = None,
    eval_file: TextSource | None = None,
    format: Literal["onnx", "hf"] | None = None,
    target: Target | None = None,
    num_samples: int | None = None,
    max_steps: int | None = None,
    max_seq_length: int | None = None,
    text_columns: Words | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    json: bool = False,
    device: str | None = None,
    dtype: Literal["float16"] | None = None,
) -> Result:
    """Prune, recover and export a model, as sparse as a budget for its loss allows.

    Args:
        model: The folder or the hub name of a PaddleNLP or Hugging Face model.
        text_file: Text like that which the model will see: plain text, a table, chats or token ids.
            A language model needs none, because it writes its own.
        output_dir: A new or empty folder, or that of a run to go on with.
        max_loss: The share of the dense score that may go. Default: 0.01, or none for a language model.
        eval_file: A file with labels to score on. Default: an estimate from a part of the text.
        format: An ONNX file in INT8, or Hugging Face's format. Default: onnx for an encoder, or else hf.
        target: The runtime to shape an ONNX file for. Only tensorrt gets sparse kernels. Default: cpu.
        num_samples: The rows or windows to calibrate on. Default: as many as have about 24,576 tokens.
        max_steps: The most steps of one recovery. Default: 1,500, or 30 passes over a short text.
        max_seq_length: The most tokens in a sample. Default: 512, or the model's limit if that is lower.
        text_columns: A table's column of text, or the two columns of a pair. Default: found from the header.
        label_column: The column of labels in eval_file. Default: found from the header.
        encoding: The file's encoding, such as gb18030. Default: detected.
        json: Print the report as one JSON object.
        device: cpu, gpu or gpu:N. Default: a GPU if there is one.
        dtype: Ship half precision. An ONNX file is then for tensorrt. Default: INT8, or as stored for hf.

    Returns:
        The keys of `report.json`: whether the model is `ok`, its task's `metric`, the scores `dense` and
        `compressed`, the `loss`, the `sparse_share`, and more. If it is not `ok`, the command exits with 1.
    """
    if max_loss and max_loss >= 1:
        raise ASPError(f"max_loss is a share below 1, such as 0.01 for 1%, not {max_loss:g}.")
    if dtype and target == "cpu":
        raise ASPError("A CPU gains nothing from float16: leave out --dtype, or give --target tensorrt.")
    check_model_name(model)
    check_label_column(label_column, eval_file)
    output = user_path(output_dir)
    check_output_dir(output)
    text = optional_text(text_file, encoding, text_columns)
    labelled = optional_text(eval_file, encoding, text_columns)
    with using_paddle(device), naming_write_errors(output):
        from ...storage.model_folder import finish_killed_saves
        from .job import Data, Goal, Job
        from .notices import tell_what_to_expect
        from .output import search_and_ship
        from .ranks import follow_orders, order, recovery_dtype
        from .report import summary_of

        join_ranks()
        data = Data(text, labelled, label_column, num_samples, max_seq_length)
        job = Job(model, data, Goal(format, target, max_loss, max_steps, dtype), output)
        if not job.is_pruned:
            # It raises now, and not after the pruning.
            recovery_dtype(job)
        if not is_first_rank():
            follow_orders(job)
            return Result()
        output.mkdir(parents=True, exist_ok=True)
        with locked(output / ".compress.lock"):
            finish_killed_saves(output)
            report = finished_report(output, job.inputs, job.goal)
            if report is None:
                if text is None:
                    order(Job.write_text)
                    job.write_text()
                tell_what_to_expect(job)
                report = search_and_ship(job)
            if report["ok"]:
                job.journal.remove()
        order(None)
    return Result(summary_of(report, output), json, **report)
