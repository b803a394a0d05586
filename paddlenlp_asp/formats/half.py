"""An ONNX graph in float16, except where that would be wrong.

onnxruntime's converter also converts the arithmetic on positions, which float16 counts only to 2,048. Between
two nodes that it is told to leave, it casts down and up again, which overflows.
"""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from .onnx_draft import Scratch, copy_of, new_node, remove_unused, set_all
from .onnx_runtime import run_onnx
from .onnx_weights import subgraphs

# Other text may give larger values than the batches that were tried.
_LARGEST = float(np.finfo(np.float16).max) / 4
_HALF = ".float16"


def in_half(draft: Any, scratch: Scratch, batches: list[dict[str, np.ndarray]]) -> tuple[Any, int]:
    """Return the graph with float32 inputs and outputs, and how many nodes would have overflowed."""
    model = copy_of(draft)
    graph, floats = model.graph, _float_tensors(model)
    chosen = _after_weights(graph, floats)
    too_large = _too_large(
        model, scratch, {name for at in chosen for name in _ends(graph.node[at])} & floats, batches
    )
    halves = {at for at in chosen if too_large.isdisjoint(_ends(graph.node[at]))}
    in_float32 = {name for at, node in enumerate(graph.node) if at not in halves for name in _reads(node)}
    stored = {tensor.name for tensor in graph.initializer} & floats - in_float32
    for tensor in (tensor for tensor in graph.initializer if tensor.name in stored):
        tensor.CopyFrom(scratch.tensor(tensor.name, scratch.values(tensor).astype(np.float16)))

    # Each tensor gets a twin of the other type, and those that nothing reads are removed afterwards.
    casts = floats - stored
    nodes = [_to_half(tensor.name) for tensor in graph.initializer if tensor.name in casts]
    for at, node in enumerate(graph.node):
        outputs = [name for name in node.output if name in casts]
        if at not in halves:
            nodes += [node, *map(_to_half, outputs)]
            continue
        for ends in (node.input, node.output):
            ends[:] = [name + _HALF if name in casts else name for name in ends]
        if node.op_type == "Cast" and outputs:
            next(setting for setting in node.attribute if setting.name == "to").i = TensorProto.FLOAT16
        nodes += [node, *(new_node("Cast", [name + _HALF], name, to=TensorProto.FLOAT) for name in outputs)]
    set_all(graph.node, nodes)
    remove_unused(graph)
    return model, len(chosen - halves)


def _to_half(name: str) -> Any:
    return new_node("Cast", [name], name + _HALF, to=TensorProto.FLOAT16)


def _ends(node: Any) -> list[str]:
    return [*node.input, *node.output]


def _reads(node: Any) -> list[str]:
    return [*node.input, *(name for inner in subgraphs(node) for one in inner.node for name in _reads(one))]


def _float_tensors(model: Any) -> set[str]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {entry.name: entry.type.tensor_type.elem_type for entry in (*graph.value_info, *graph.output)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return {name for name, kind in types.items() if kind == TensorProto.FLOAT}


def _after_weights(graph: Any, floats: set[str]) -> set[int]:
    """Return the indices of the nodes that compute with weights, but not with an output, as pooling does.

    The others work on the ids and the mask alone.
    """
    computed = {tensor.name for tensor in graph.initializer} & floats
    finished, chosen = {output.name for output in graph.output}, set()
    for at, node in enumerate(graph.node):
        if not finished.isdisjoint(_reads(node)):
            finished.update(node.output)
        elif not computed.isdisjoint(_reads(node)):
            computed.update(
                floats.intersection(node.output) if node.op_type != "QuantizeLinear" else node.output
            )
            chosen |= set() if subgraphs(node) else {at}
    return chosen


def _too_large(
    model: Any, scratch: Scratch, names: set[str], batches: list[dict[str, np.ndarray]]
) -> set[str]:
    """Run in float32. A CPU computes most float16 nodes in float32 too, so it would hide an overflow."""
    model, stored = copy_of(model), {tensor.name: tensor for tensor in model.graph.initializer}
    peaks = {name: np.abs(scratch.values(stored[name])).max(initial=0) for name in names & stored.keys()}
    watched, nodes = sorted(names - stored.keys()), []
    for node in model.graph.node:
        nodes.append(node)
        for name in names.intersection(node.output):
            nodes += [
                new_node("Abs", [name], f"{name}.size"),
                new_node("ReduceMax", [f"{name}.size"], f"{name}.peak", keepdims=0),
            ]
    set_all(model.graph.node, nodes)
    session = scratch.showing(model, (f"{name}.peak" for name in watched))
    peaks |= zip(watched, np.max([run_onnx(session, batch) for batch in batches], 0), strict=True)
    return {name for name, peak in peaks.items() if not peak <= _LARGEST}
