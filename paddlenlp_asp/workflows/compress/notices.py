"""What a run says before it starts, if sparsity is not expected to make its file faster."""

from ...errors import tell_once
from ..common import command_line
from .job import Job
from .shipping import ships_int8

# The least widths from which published timings show a gain. docs/deployment.md has them.
_LEAST_WIDTH_IN_INT8 = 768
_LEAST_WIDTH_IN_HALF = 1024


def tell_what_to_expect(job: Job) -> None:
    """Say if the model is too narrow for sparse kernels, or if its target has none."""
    width = max(min(entry.shape) for entry in job.sparse.report if entry.pruned)
    least = _LEAST_WIDTH_IN_INT8 if ships_int8(job) else _LEAST_WIDTH_IN_HALF
    if width < least:
        tell_once(
            f"With a width of {width:,}, this model is too narrow to be expected to gain speed from 2:4, "
            f"even on a GPU. In this precision, gains start at about {least:,}."
        )
    if ships_int8(job) and job.target == "cpu" and not job.is_pruned:
        _tell_of_dense_int8(job)


def _tell_of_dense_int8(job: Job) -> None:
    text = job.text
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
