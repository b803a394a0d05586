"""The tensors that an ONNX graph stores, and what it does with each. It needs no Paddle."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx import numpy_helper
from onnx_ir.convenience import create_value_mapping, get_const_tensor

EMBEDDING = "embedding"
# For each operator that takes a quantized weight, the input that has its zero point.
_ZERO_POINT_INPUTS = {
    "DequantizeLinear": 2,
    "MatMulInteger": 3,
    "DynamicQuantizeMatMul": 3,
    "MatMulIntegerToFloat": 5,
}
# The second input of these is a weight.
_PRODUCTS = ("MatMul", "Gemm", "Attention", "MatMulInteger", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")
_KEEP_ZEROS = ("Identity", "Cast", "QuantizeLinear", "DequantizeLinear", "Transpose")
_SUMS = ("Add", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization")


def name_of(value: ir.Value | None) -> str:
    """Return a value's name, or "" for an optional input that is left out."""
    return getattr(value, "name", "")


def read_tensor(tensor: ir.TensorProtocol, folder: Path) -> np.ndarray:
    """Return the values of a tensor whose external data, if it has any, is in `folder`.

    `tensor.numpy()` would keep them in memory, and rejects links, such as those of Hugging Face's cache.
    """
    return numpy_helper.to_array(ir.to_proto(tensor), str(folder))


class Wiring:
    """How a graph, whose external data is in `folder`, uses its stored tensors.

    Attributes:
        tensors: By name, the initializers and the constants, with those of branches and loops.
        roles: By name, a layer's reduction axis, or the reason why a matrix need not be sparse. A matrix
            that only unknown operators read has no role.
    """

    def __init__(self, graph: ir.Graph, folder: Path) -> None:
        self._folder = folder
        self._values = create_value_mapping(graph)
        self.tensors: dict[str, ir.TensorProtocol] = {}
        self.roles: dict[str, int | str] = {}
        for name, value in self._values.items():
            tensor = get_const_tensor(value)
            if tensor is not None:
                self.tensors[name] = tensor
                self._find_role(name)
        backbone = self._backbone(graph)
        for name, role in self.roles.items():
            if backbone and name not in backbone and role != EMBEDDING:
                self.roles[name] = "task head"

    def read(self, name: str) -> np.ndarray:
        """Return a tensor's values. A quantized matrix is shifted by its zero point, so its zeros are 0."""
        array = read_tensor(self.tensors[name], self._folder)
        if array.size == 1:
            # Attention masks are filled with an infinite scalar, so that is made finite. A NaN stays.
            return np.nan_to_num(np.float32(array).reshape(1), nan=np.nan)
        # The node that reads a quantized matrix has its zero point, which may be one for each channel.
        for node in self._values[name].consumers():
            zero_point = self.tensors.get(_zero_point_of(node))
            if array.ndim > 1 and zero_point is not None:
                axis = node.attributes.get_int("axis", 1)
                shifted = array.swapaxes(axis, -1) - read_tensor(zero_point, self._folder)
                return shifted.swapaxes(axis, -1)
        return array

    def _find_role(self, name: str) -> None:
        """Give a tensor the role that its first reader gives it. Any lookup makes it an embedding."""
        is_matrix = len(self.tensors[name].shape) == 2
        for node, index, is_transposed in _readers(self._values[name]):
            if node.op_type == "Conv" and index == 1:
                self.roles.setdefault(name, 1)
            elif is_matrix and node.op_type in _PRODUCTS and index == 1:
                is_flipped = bool(node.attributes.get_int("transB")) != is_transposed
                self.roles.setdefault(name, int(is_flipped))
            elif is_matrix and _looks_rows_up(node):
                self.roles[name] = EMBEDDING

    def _backbone(self, graph: ir.Graph) -> set[str]:
        """Return the weights that come before some residual connection. Those after the last are heads."""
        inputs = set(map(name_of, graph.inputs)) - self.tensors.keys()
        # For each value, the inputs and the weights that it is computed from.
        sources = {name: {name} for name in (*inputs, *self.roles)}
        backbone: set[str] = set()
        for node in graph.all_nodes():
            found = [sources.get(name_of(value), set()) for value in node.inputs]
            if node.op_type in _SUMS:
                # A residual connection adds a value to one that is computed from it.
                shortcut, branch = sorted(found[:2], key=len)
                if shortcut & inputs and shortcut < branch:
                    backbone |= branch
            if node.op_type not in ("Shape", "Constant"):
                sources |= dict.fromkeys(map(name_of, node.outputs), set().union(*found))
        return backbone


def _readers(value: ir.Value, is_transposed: bool = False) -> Iterator[tuple[ir.Node, int, bool]]:
    """Yield each node that computes with `value`, the input that takes it, and whether it is transposed."""
    for node, index in value.uses():
        if node.op_type in _KEEP_ZEROS and index == 0:
            yield from _readers(node.outputs[0], is_transposed != (node.op_type == "Transpose"))
        else:
            yield node, index, is_transposed


def _zero_point_of(node: ir.Node) -> str:
    """Return the name of the zero point of a node's weight, or "" if it has none."""
    for index, value in enumerate(node.inputs):
        if index == _ZERO_POINT_INPUTS.get(node.op_type):
            return name_of(value)
    return ""


def _looks_rows_up(node: ir.Node) -> bool:
    """Return whether a matrix that `node` reads is an embedding."""
    if node.op_type == "Mul":
        # paddle2onnx looks rows up in the product of a table and a mask for its padding row.
        return any(reader.op_type == "Gather" for reader in node.successors())
    return node.op_type == "Gather"
