"""An encoder as an ONNX file, converted from its graph for Paddle Inference."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import paddle

from ..errors import ASPError, tell_once
from ..masks.arrays import to_host
from ..metadata import KEY, model_metadata
from ..runtime.outputs import predictions
from ..runtime.patching import replaced
from ..scoring.scores import Runner
from ..tasks.base import Outputs
from ..tasks.batches import Batch
from .graph import Graph, check_outputs, scratch_in, write_graph
from .onnx_runtime import naming_runtime_errors, open_session, require_packages, run_onnx

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir

    from .onnx_draft import Scratch

# The first whose Q/DQ nodes take float16.
_OPSET = 19


def require_onnx(dtype: str | None) -> None:
    """Raise unless the packages for ONNX are installed, and can write `dtype`."""
    if dtype == "bfloat16":
        raise ASPError("ONNX export has no bfloat16: use --dtype float16.")
    require_packages("onnx_ir", "paddle2onnx", "onnxruntime")


def write_onnx(graph: Graph, folder: Path, dtype: str) -> None:
    """Write `model.onnx` into `folder`, and check that it gives the model's outputs."""
    from .attention import reorder_attention
    from .half import convert_to_half
    from .onnx_draft import Scratch

    path = folder / "model.onnx"
    probes = graph.probes()
    with scratch_in(folder) as place:
        scratch = Scratch(place)
        draft = _with_weights(_convert_nodes(graph, place), graph, scratch)
        reorder_attention(draft)
        if dtype == "float16":
            count = convert_to_half(draft, scratch, [feed for feed, _ in probes])
            if count:
                tell_once(
                    f"{count} nodes stay in float32, because their values come near the limit of float16."
                )
        scratch.save(draft, path)
    check_outputs(partial(run_onnx, open_session(path)), probes, dtype)


def onnx_runner(path: Path) -> Runner:
    """Return a function that gives for a batch what the model gives after `fix_for_plain_text`."""
    session = open_session(path)
    # The graph of a discriminator gives one score for each token, without an axis for it.
    scores_tokens = [output.shape for output in session.get_outputs()] == [["batch", "sequence"]]

    def run(batch: Batch) -> Outputs:
        with naming_runtime_errors(path):
            outputs = predictions(list(map(paddle.to_tensor, run_onnx(session, batch))))
        if scores_tokens:
            return [outputs[0].unsqueeze(-1)]
        return outputs

    return run


def _convert_nodes(graph: Graph, folder: Path) -> "onnx.ModelProto":
    """Convert the nodes alone. With the weights, the converter could not return over 2 GiB."""
    import onnx
    import paddle2onnx

    def fail(message: str) -> None:
        raise ASPError(f"paddle2onnx cannot convert this {type(graph.model).__name__}. {message}")

    write_graph(graph, folder)
    (folder / "model.pdiparams").unlink()
    # Its own `error` ends the process.
    log = paddle2onnx.utils.logging
    with _printing_to_stderr(), replaced(log, "warning", lambda *_: None), replaced(log, "error", fail):
        data = paddle2onnx.export(
            str(folder / "model.json"), "", opset_version=_OPSET, enable_onnx_checker=False
        )
    return onnx.load_from_string(data)


def _with_weights(nodes: "onnx.ModelProto", graph: Graph, scratch: "Scratch") -> "ir.Model":
    """Add the weights, with the checkpoint's names and its record, so that `verify` needs no other file."""
    import onnx_ir as ir

    from .onnx_draft import set_initializer, tidy

    named = [*graph.named_buffers(), *graph.model.named_parameters()]
    weights = {tensor.name: (name, tensor) for name, tensor in named}
    # These are empty. Only those that the outputs depend on get their values.
    for paddle_name in weights:
        nodes.graph.initializer.add(name=paddle_name)
    del nodes.graph.value_info[:]
    names = [entry.name for entry in nodes.graph.input] + graph.output_names
    for entry, name in zip([*nodes.graph.input, *nodes.graph.output], names, strict=True):
        # TensorRT takes the sizes that share a name to be equal.
        for size, axis in zip(entry.type.tensor_type.shape.dim, graph.axes_of(name), strict=False):
            size.dim_param = axis

    draft = ir.from_proto(nodes)
    tidy(draft)
    ir.convenience.rename_values(draft.graph.outputs, graph.output_names)
    for paddle_name, (name, tensor) in weights.items():
        if paddle_name in draft.graph.initializers:
            value = set_initializer(draft.graph, paddle_name, scratch.tensor(to_host(tensor)))
            value.name = name
    metadata = model_metadata(graph.model)
    if metadata:
        draft.metadata_props[KEY] = json.dumps(metadata.to_dict())
    return draft


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Keep what compiled code prints out of the command's result."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
