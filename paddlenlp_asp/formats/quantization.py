"""An exported encoder in INT8, and the check that it still gives the answers of float32."""

from pathlib import Path

from ..data.split import hold_out
from ..files import Json
from ..scoring.comparison import NOT_HELD_OUT, Comparison, describe
from ..storage.weights import weight_bytes
from ..tasks.base import Task
from ..tasks.batches import first_tokens, in_batches
from ..tasks.sample_maker import Sample
from .checking import check_saved
from .graph import scratch_in
from .int8_graph import CpuGraph, TensorRTGraph
from .onnx import onnx_runner
from .onnx_draft import Scratch

_GRAPHS = {"cpu": CpuGraph, "tensorrt": TensorRTGraph}
# Three times as many gave no better file.
_CALIBRATION_TOKENS = 4096
# In the unit of `_loss`.
_POOR = 0.05
_POOR_AGREEMENT = 0.95


def quantize_file(path: Path, samples: list[Sample], target: str, reads_all: bool = False) -> list[str]:
    """Replace the float32 graph in `path` by INT8, and return the names of the weights that now are."""
    if not reads_all:
        samples = first_tokens(samples, _CALIBRATION_TOKENS)
    with scratch_in(path.parent) as place:
        scratch = Scratch(place)
        draft = scratch.load(path)
        graph = _GRAPHS[target](draft, scratch)
        graph.quantize(in_batches(samples))
        scratch.save(draft, path)
    return list(graph.layers)


def quantize_and_check(
    path: Path, task: Task, samples: list[Sample], target: str, reads_all: bool
) -> tuple[Json, str, bool]:
    """Quantize the file in `path`. Return its scores against float32, a report, and whether it is poor."""
    # The tenth that `Samples.split` holds out of a small file would let many poor graphs pass.
    samples, held_out = hold_out(samples, len(samples) // 4)
    float_size = weight_bytes(path.parent)
    reference = onnx_runner(path)
    layers = quantize_file(path, samples, target, reads_all)
    quantized = onnx_runner(path)
    comparison = Comparison(task)
    for batch in in_batches(held_out or samples):
        comparison.add(batch, reference(batch), quantized(batch))
    result = comparison.result()

    size = weight_bytes(path.parent)
    count = f"All {len(layers)} Linear layers of the backbone compute in INT8."
    if target == "tensorrt":
        weights = check_saved(path, {"pattern": "2:4", "mask_algo": "mask_1d"}).weights
        suitable = [
            weight for weight in weights if weight.name in layers and weight.holds and weight.kernel_sizes
        ]
        count += f" A sparse kernel can take {len(suitable)} of them."
    kind = "held-out samples" if held_out else NOT_HELD_OUT
    report = (
        f"{path.name} has {size / 1e6:,.1f} MB, {size / float_size:.2f} of its size in float32.\n{count}\n"
        f"{describe(result, kind, reference='float32')}"
    )
    return result, report, _is_poor(result)


def _loss(result: Json) -> float:
    """Return the KL divergence of logits, the relative squared error of embeddings, or 1 - r² of scores."""
    if "correlation" in result:
        return 1 - result["correlation"] ** 2
    if "kl" in result:
        return result["kl"]
    return result["squared_error"]


def _is_poor(result: Json) -> bool:
    """Return whether the loss is too high, or the answers agree too rarely."""
    # Allow for chance, by a one-sided test at 95%. Among ten samples, one near-tie would decide.
    margin = 1.645 * (_POOR_AGREEMENT * (1 - _POOR_AGREEMENT) / result["samples"]) ** 0.5
    return not _loss(result) <= _POOR or result.get("top1_agreement", 1) < _POOR_AGREEMENT - margin
