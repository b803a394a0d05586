"""`export`: a sparse model in the format of another runtime."""

from typing import Literal

from ..data.text import TextSource
from ..errors import ASPError, first_few, naming_write_errors
from ..files import Json
from ..models.source import Name, check_model_name
from ..storage.output_folder import new_folder
from .common import FailedRun, Result, workflow
from .options import Dtype, Target, Words, explicit_settings, optional_text
from .paddle_state import using_paddle

_INT8_SAMPLES = 512
_INT8_TOKENS = 16_384
# Runtimes that look through a folder for an .onnx file do not find this one.
_REJECTED = "model.onnx.rejected"


@workflow
def export(
    model: Name,
    *,
    format: Literal["hf", "onnx", "inference", "paddle"],
    output_dir: Name,
    dtype: Dtype | None = None,
    allow_dense: bool = False,
    adapter: Name | None = None,
    quantize: Literal["int8"] | None = None,
    target: Target | None = None,
    calibration_file: TextSource | None = None,
    num_samples: int | None = None,
    max_seq_length: int | None = None,
    text_columns: Words | None = None,
    encoding: str | None = None,
    pattern: str | None = None,
    mask_algo: str | None = None,
    include: Words | None = None,
    exclude: Words | None = None,
) -> Result:
    """Write a sparse model for another runtime, as dense weights with zeros.

    Args:
        model: The folder or the hub name of a PaddleNLP or Hugging Face model.
        format: For transformers, for ONNX runtimes, for Paddle Inference, or for PaddleNLP.
        output_dir: A new or empty folder.
        dtype: The type of the weights. Sparse kernels need 16 bits, or int8. Default: as stored.
        allow_dense: Export a model that lacks the pattern.
        adapter: The folder of a LoRA adapter to merge into the model first.
        quantize: For onnx, make the weights and the activations INT8.
        target: For int8, the runtime to shape the graph for. Only tensorrt gets sparse kernels. Default: cpu.
        calibration_file: For int8, text like that which the model will see.
        num_samples: For int8, the rows or lines to read. Default: about 4,096 tokens to calibrate on.
        max_seq_length: The most tokens in a sample. Default: 512, or the model's limit if that is lower.
        text_columns: A table's column of text, or the two columns of a pair. Default: found from the header.
        encoding: The file's encoding, such as gb18030. Default: detected.
        pattern: N weights kept of every M. Default: the model's own, or else 2:4.
        mask_algo: mask_1d, or for transposable masks mask_2d_greedy or mask_2d_best.
        include: Globs of weights to prune besides the default ones. Default: the model's own.
        exclude: Globs of weights to leave dense. Default: the model's own.

    Returns:
        The `output_dir`, the `format` and the `dtype`. For int8, also its scores against float32.
    """
    check_model_name(model)
    settings = explicit_settings(pattern=pattern, mask_algo=mask_algo, include=include, exclude=exclude)
    if quantize:
        if format != "onnx":
            raise ASPError(f"--quantize needs --format onnx, not {format}.")
        if dtype not in (None, "float32"):
            raise ASPError(f"With --quantize, the target decides the other types: leave out --dtype {dtype}.")
        if calibration_file is None:
            raise ASPError("--quantize needs --calibration_file: text like that which the model will see.")
    elif target and (format, dtype) != ("onnx", "float16"):
        raise ASPError("--target is for an ONNX file with --quantize int8, or in float16, which suits any.")
    elif calibration_file is not None or num_samples or max_seq_length or text_columns or encoding:
        raise ASPError("--calibration_file and its options are only for --quantize int8.")
    text = optional_text(calibration_file, encoding, text_columns)

    with new_folder(output_dir, model) as folder, using_paddle(), naming_write_errors(folder):
        from ..data.samples import Samples
        from ..formats.model import load_for_export, write_model
        from ..formats.onnx import require_onnx
        from ..tasks import task_of
        from ..tasks.batches import first_tokens

        if format == "onnx":
            require_onnx(dtype)
        sparse, tokenizer, default_dtype = load_for_export(model, format, adapter, settings)
        dense = sparse.dense_weights()
        if dense and not allow_dense:
            raise ASPError(
                f"{model} is not {sparse.pattern} sparse: {first_few(dense)}. Prune it first, give its "
                "--pattern or --exclude, or pass --allow_dense."
            )
        if text:
            task = task_of(sparse.model, tokenizer)
            samples = Samples(text, task, max_seq_length).take(num_samples or _INT8_SAMPLES)
            if not num_samples:
                samples = first_tokens(samples, _INT8_TOKENS)
        # The quantizer starts from float32. ONNX runtimes lack bfloat16 kernels, and float16 its range.
        if quantize or (format, default_dtype) == ("onnx", "bfloat16"):
            default_dtype = "float32"
        has_tokenizer = write_model(sparse, tokenizer, folder, format, dtype or default_dtype)
        scores: Json = {}
        report = ""
        is_poor = False
        if quantize:
            from ..formats.quantization import quantize_and_check

            scores, report, is_poor = quantize_and_check(
                folder / "model.onnx", task, samples, target or "cpu", reads_all=bool(num_samples)
            )
        if is_poor:
            (folder / "model.onnx").rename(folder / _REJECTED)
    if is_poor:
        print(report)
        raise FailedRun(
            f"The INT8 model agrees poorly with the float32 one, so {output_dir} has it only as {_REJECTED}. "
            "Calibrate on more text like that which it will see, or export with --dtype float16 and without "
            "--quantize."
        )

    what = "a dense model" if dense else f"{len(sparse.chosen)} {sparse.pattern} weights"
    if not has_tokenizer:
        what += " without a tokenizer"
    if quantize and not target:
        report += "\nThe graph is shaped for a CPU. For a GPU's sparse kernels, pass --target tensorrt."
    final_dtype = quantize or dtype or default_dtype
    lines = f"Exported {what}, as {format} in {final_dtype}, to {output_dir}.\n{report}".strip()
    return Result(lines, output_dir=str(output_dir), format=format, dtype=final_dtype, **scores)
