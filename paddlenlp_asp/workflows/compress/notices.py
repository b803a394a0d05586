"""What a run says before it starts, if sparsity is not expected to make its file faster."""

from ...errors import tell_once
from ..common import command_line
from .job import Job


def tell_what_to_expect(job: Job) -> None:
    """Say that a CPU gains nothing from sparsity, and give the command that is enough there."""
    if job.format != "onnx" or job.target != "cpu" or job.is_pruned:
        return
    text = job.data.text
    words: list[object] = ["export", job.model, "--allow_dense", "--format", "onnx", "--quantize", "int8"]
    words += ["--calibration_file", text.name, "--output_dir", f"{job.output}-dense"]
    if text.columns:
        words += ["--text_columns", *text.columns]
    if text.encoding:
        words += ["--encoding", text.encoding]
    tell_once(
        "On a CPU, dense INT8 is as fast as this run's result, and 2:4 pays only with --target tensorrt. "
        f"For dense INT8, run: {command_line(*words)}"
    )
