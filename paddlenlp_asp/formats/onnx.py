"""An encoder as an ONNX file, converted from its graph for Paddle Inference."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import paddle

from ..errors import ASPError, tell_once
from ..masks.arrays import to_host
from ..metadata import KEY, model_metadata
from ..runtime.outputs import predictions
from ..runtime.patching import replaced
from ..scoring.comparison import Batch
from ..scoring.scores import Runner
from ..tasks.base import Outputs
from .graph import Graph, check_outputs, scratch_in, write_graph
from .onnx_runtime import naming_runtime_errors, open_session, require_packages, run_onnx
from .onnx_weights import all_nodes

# The first whose Q/DQ nodes take float16.
_OPSET = 19


def require_onnx(dtype: str | None) -> None:
    if dtype == "bfloat16":
        raise ASPError("ONNX export has no bfloat16: use --dtype float16.")
    require_packages("onnx", "paddle2onnx", "onnxruntime")


def write_onnx(graph: Graph, folder: Path, dtype: str) -> None:
    from .half import in_half
    from .onnx_draft import Scratch

    probes = graph.probes()
    with scratch_in(folder) as place:
        write_graph(graph, place, "float32")
        (place / "model.pdiparams").unlink()
        draft = _with_weights(_converted(place / "model.json", graph), graph, scratch := Scratch(place))
        if dtype == "float16":
            draft, kept = in_half(draft, scratch, [feed for feed, _ in probes])
            if kept:
                tell_once(
                    f"{kept} nodes stay in float32, because their values come near the limit of float16."
                )
        scratch.save(draft, folder / "model.onnx")
    session = open_session(folder / "model.onnx")
    for feed, expected in probes:
        check_outputs(run_onnx(session, feed), expected, dtype)


def onnx_runner(path: Path) -> Runner:
    """Return a function that gives for a batch what the model gives after `fix_for_plain_text`."""
    session = open_session(path)
    scores_tokens = [output.shape for output in session.get_outputs()] == [["batch", "sequence"]]

    def run(batch: Batch) -> Outputs:
        with naming_runtime_errors(path):
            outputs = predictions(list(map(paddle.to_tensor, run_onnx(session, batch))))
        return [outputs[0].unsqueeze(-1)] if scores_tokens else outputs

    return run


def _converted(program: Path, graph: Graph) -> Any:
    """Convert the nodes alone. With the weights, the converter could not return over 2 GiB."""
    import onnx
    import paddle2onnx

    def fail(message: str) -> None:
        raise ASPError(f"paddle2onnx cannot convert this {type(graph.model).__name__}. {message}")

    # Its own `error` ends the process.
    log = paddle2onnx.utils.logging
    with _printing_to_stderr(), replaced(log, "warning", lambda *_: None), replaced(log, "error", fail):
        data = paddle2onnx.export(str(program), "", opset_version=_OPSET, enable_onnx_checker=False)
    return onnx.load_from_string(data)


def _with_weights(draft: Any, graph: Graph, scratch: Any) -> Any:
    """Add the weights, with the checkpoint's names and its record, so that `verify` needs no other file."""
    from .onnx_draft import remove_unused

    remove_unused(draft.graph)
    tensors = [*graph.named_buffers(), *graph.model.named_parameters()]
    names = {tensor.name: name for name, tensor in tensors}
    names |= {output.name: name for output, name in zip(draft.graph.output, graph.output_names, strict=True)}
    for node in all_nodes(draft.graph):
        for ends in (node.input, node.output):
            ends[:] = [names.get(name, name) for name in ends]
    used = {name for node in all_nodes(draft.graph) for name in node.input}
    draft.graph.initializer.extend(
        scratch.tensor(name, to_host(tensor)) for name, tensor in tensors if name in used
    )
    del draft.graph.value_info[:]
    for entry in (*draft.graph.input, *draft.graph.output):
        entry.name = names.get(entry.name, entry.name)
        # TensorRT takes the sizes that share a name to be equal.
        for size, axis in zip(entry.type.tensor_type.shape.dim, graph.axes_of(entry.name), strict=False):
            size.dim_param = axis
    if metadata := model_metadata(graph.model):
        draft.metadata_props.add(key=KEY, value=json.dumps(metadata.to_dict()))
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
