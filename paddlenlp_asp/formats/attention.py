"""Attention in the form that TensorRT fuses into one kernel: softmax((Q * scale) @ K + mask) @ V."""

import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass
from onnx_ir.tape import Tape

from .onnx_draft import tidy


def reorder_attention(draft: ir.Model) -> None:
    """Move a scale from the scores to Q, and add all else at once. XLM-R and MPNet need this."""
    # Each dropout has left an Identity, on both sides of the softmax too.
    IdentityEliminationPass()(draft)
    op = Tape(draft.graph).op
    for softmax in [node for node in draft.graph if node.op_type == "Softmax"]:
        terms = []
        node = _source(softmax, 0)
        while node.op_type == "Add":
            terms.append(node.inputs[1])
            node = _source(node, 0)
        if node.op_type != "Mul" or not terms:
            continue
        product = _source(node, 0)
        if product.op_type == "MatMul" and _source(node, 1).op_type == "Constant":
            query, key = product.inputs
            scores = op("MatMul", [op("Mul", [query, node.inputs[1]]), key])
            softmax.replace_input_with(0, op("Add", [scores, op("Sum", terms)]))
    tidy(draft)


def _source(reader: ir.Node, index: int) -> ir.Node:
    """Return the node that computes an input of `reader`. A stored input gets a node of no type."""
    value = reader.inputs[index]
    node = value.producer() if value else None
    return node or ir.node("", [])
