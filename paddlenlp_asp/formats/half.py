"""An ONNX graph in float16, except where that would be wrong.

onnxruntime's converter also converts the arithmetic on positions, which float16 counts only to 2,048. Between
two nodes that it is told to leave, it casts down and up again, which overflows.
"""

import numpy as np
import onnx_ir as ir
from onnx.shape_inference import infer_shapes
from onnx_ir.convenience import create_value_mapping
from onnx_ir.tape import Tape
from onnx_ir.traversal import RecursiveGraphIterator

from .onnx_draft import Scratch, detach, set_initializer, tidy
from .onnx_runtime import Feed, run_onnx
from .onnx_wiring import name_of, read_tensor

# Other text may give larger values than the batches that were tried.
_LARGEST = float(np.finfo(np.float16).max) / 4


def convert_to_half(draft: ir.Model, scratch: Scratch, batches: list[Feed]) -> int:
    """Convert `draft` in place, and return how many nodes stay in float32 because `batches` overflow them.

    Its inputs and outputs keep their types.
    """
    floats = _float_values(draft)
    candidates = _after_weights(draft.graph, set(floats))
    floats = [value for value in floats if _nodes_at(value) & candidates]
    half_nodes = candidates.copy()
    for value, peak in zip(floats, _peaks(draft, scratch, floats, batches), strict=True):
        if not peak <= _LARGEST:
            half_nodes -= _nodes_at(value)
    for value in floats:
        if value.const_value is not None and half_nodes.issuperset(value.consumers()):
            weight = read_tensor(value.const_value, scratch.folder)
            set_initializer(draft.graph, name_of(value), scratch.tensor(weight.astype(np.float16)))
        else:
            _add_cast(value, half_nodes)
    tidy(draft)
    return len(candidates - half_nodes)


def _add_cast(value: ir.Value, half_nodes: set[ir.Node]) -> None:
    """Give `value` a twin of the other type, and each reader the one that it needs."""
    tape = Tape(value.graph)
    producer = value.producer()
    if producer in half_nodes:
        half = value
        value = tape.op("Cast", [half], {"to": ir.DataType.FLOAT}, output=detach(half))
        if producer.op_type == "Cast":
            producer.attributes.add(ir.AttrInt64("to", ir.DataType.FLOAT16))
    else:
        half = tape.op("Cast", [value], {"to": ir.DataType.FLOAT16})
    for node, index in value.uses():
        if node in half_nodes:
            node.replace_input_with(index, half)


def _nodes_at(value: ir.Value) -> set[ir.Node | None]:
    """Return the nodes that write or read `value`."""
    return {value.producer(), *value.consumers()}


def _float_values(draft: ir.Model) -> list[ir.Value]:
    """Return the values that are float32. The types are inferred on a copy, to keep them out of the file."""
    typed = create_value_mapping(ir.from_proto(infer_shapes(ir.to_proto(draft))).graph)
    values = create_value_mapping(draft.graph, include_subgraphs=False)
    return [value for name, value in values.items() if typed[name].dtype == ir.DataType.FLOAT]


def _after_weights(graph: ir.Graph, floats: set[ir.Value]) -> set[ir.Node]:
    """Return the nodes that compute with weights, but not with an output, as pooling does.

    The others work on the ids and the mask alone, or are branches and loops.
    """
    from_weights = floats.intersection(graph.initializers.values())
    from_outputs = set(graph.outputs)
    nodes = set()
    for node in graph:
        with_inner_nodes = list(RecursiveGraphIterator(ir.GraphView([], [], nodes=[node])))
        inputs = {value for reader in with_inner_nodes for value in reader.inputs}
        if inputs & from_outputs:
            from_outputs.update(node.outputs)
        elif inputs & from_weights:
            from_weights.update(floats.intersection(node.outputs))
            if node.op_type == "QuantizeLinear":
                from_weights.update(node.outputs)
            if with_inner_nodes == [node]:
                nodes.add(node)
    return nodes


def _peaks(draft: ir.Model, scratch: Scratch, values: list[ir.Value], batches: list[Feed]) -> np.ndarray:
    """Return the largest magnitude that each value takes.

    It runs in float32. A CPU computes most float16 nodes in float32 too, so it would hide an overflow.
    """
    tape = Tape(draft.graph)
    peaks = [tape.op("ReduceMax", [tape.op("Abs", [value])], {"keepdims": 0}) for value in values]
    session = scratch.session_for(draft, map(name_of, peaks))
    tidy(draft)
    return np.max([run_onnx(session, batch) for batch in batches], 0)
