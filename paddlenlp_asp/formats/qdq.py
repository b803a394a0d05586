"""An ONNX graph in INT8: Q/DQ nodes, symmetric, with a scale for each output channel of a weight.

One form cannot serve both targets. A CPU is fastest with float32 around its integer kernels. TensorRT's
sparse kernels need float16 there, or a quantized output.
"""

from functools import cache

import numpy as np
import onnx_ir as ir
from onnx_ir.tape import Tape

from ..errors import ASPError
from .activation_ranges import LARGEST_INT8
from .onnx_draft import Scratch, detach, set_initializer, tidy
from .onnx_wiring import EMBEDDING, Wiring, name_of

Ranges = dict[str, float]
"""The range of each activation that is quantized. The others stay in float."""

# TensorRT can do these on a product before it quantizes it.
_ELEMENTWISE = ("Identity", "Add", "Mul", "Div", "Erf", "Gelu", "Relu", "Tanh", "Sigmoid", "Softplus")


class QDQGraph:
    """Quantizes the backbone's MatMuls, and for a CPU the word embedding. All else stays in float.

    Attributes:
        weights: By the name of each input that needs a range, the weights that it is multiplied by.
        outputs: By the name of each output that needs a range, the input of its MatMul.
    """

    def __init__(self, draft: ir.Model, scratch: Scratch, for_tensorrt: bool) -> None:
        self._draft = draft
        self._scratch = scratch
        self.for_tensorrt = for_tensorrt
        self._wiring = Wiring(draft.graph, scratch.folder)
        # Each weight is converted once, for all trials.
        self._in_int8 = cache(self._convert_to_int8)
        self._in_half = cache(self._convert_to_half)

        self.weights: dict[str, list[str]] = {}
        self.outputs: dict[str, str] = {}
        for node in filter(self._has_weight, draft.graph):
            source, weight = map(name_of, node.inputs)
            self.weights.setdefault(source, []).append(weight)
            if for_tensorrt and not self._feeds_matmul(node):
                self.outputs[name_of(self._after_bias(node))] = source
        if not self.weights:
            raise ASPError("The model's graph has no MatMul with a weight, so nothing can be quantized.")
        tables = [name for name, role in self._wiring.roles.items() if role == EMBEDDING]
        # The largest table is the word embedding.
        self._words = max(tables, key=lambda name: self._wiring.tensors[name].size, default="")

    def with_ranges(self, ranges: Ranges) -> ir.Model:
        """Return the quantized draft, in float32. The MatMuls of an input without a range stay in float."""
        model = self._draft.clone()
        graph = model.graph
        for node in list(graph):
            if self._has_weight(node):
                self._quantize_matmul(graph, node, ranges)
            elif node.op_type == "Gather" and name_of(node.inputs[0]) == self._words:
                self._quantize_words(graph, node)
            output = node.outputs[0]
            name = name_of(output)
            if name in ranges and self.outputs.get(name) in ranges:
                _add_pair(output, self._add_scale(graph, name, ranges[name]), result=detach(output))
        tidy(model)
        return model

    def _quantize_matmul(self, graph: ir.Graph, node: ir.Node, ranges: Ranges) -> None:
        """Give a MatMul quantized inputs of its own, which leaves the residual stream in float."""
        activation, matrix = node.inputs
        source, weight = map(name_of, node.inputs)
        if source in ranges:
            scale = self._add_scale(graph, source, ranges[source])
            if self.for_tensorrt:
                activation = _add_pair(activation, scale)
                # TensorRT rounds the weight itself, and NVIDIA's tools look for the pattern in float weights.
                limits = abs(self._wiring.read(weight)).max(0)
                matrix = _add_pair(matrix, self._add_scale(graph, weight, limits), axis=1)
            else:
                # onnxruntime merges equal Q nodes, and has no integer kernel for one that several MatMuls
                # share. A Q node with one scale ignores its axis, so that can tell them apart.
                activation = _add_pair(activation, scale, axis=self.weights[source].index(weight) % 3)
                matrix = Tape(graph).op("DequantizeLinear", self._add_int8(graph, weight), {"axis": 1})
        elif not self.for_tensorrt:
            # Given an INT8 weight, onnxruntime would round the input too.
            set_initializer(graph, weight, self._in_half(weight))
            matrix = Tape(graph).op("Cast", [matrix], {"to": ir.DataType.FLOAT})
        node.replace_input_with(0, activation)
        node.replace_input_with(1, matrix)

    def _quantize_words(self, graph: ir.Graph, gather: ir.Node) -> None:
        """Look the rows of the word embedding up in INT8, and dequantize only those."""
        # A table that the head shares would be dequantized in full for every batch.
        if self.for_tensorrt or len(graph.initializers[self._words].uses()) > 1:
            return
        # Given the zero point, onnxruntime would dequantize the entire table too.
        table, scale, _ = self._add_int8(graph, self._words)
        gather.replace_input_with(0, table)
        rows = gather.outputs[0]
        Tape(graph).op("DequantizeLinear", [rows, scale], output=detach(rows))

    def _add_int8(self, graph: ir.Graph, name: str) -> list[ir.Value]:
        """Store a weight in INT8 for a CPU, and return it with its scale and its zero point."""
        rounded, limits = self._in_int8(name)
        return [set_initializer(graph, f"{name}_quantized", rounded), *self._add_scale(graph, name, limits)]

    def _add_scale(self, graph: ir.Graph, name: str, limits: float | np.ndarray) -> list[ir.Value]:
        """Store the scale and the zero point that turn `limits` into 127, and return both."""
        scale = self._scale(limits)
        return [
            set_initializer(graph, f"{name}_scale", ir.tensor(scale)),
            set_initializer(graph, f"{name}_zero_point", ir.tensor(np.zeros_like(scale, np.int8))),
        ]

    def _scale(self, limits: float | np.ndarray) -> np.ndarray:
        """Return the scale for `limits`, which must not round to zero in the graph's type."""
        dtype = np.float16 if self.for_tensorrt else np.float32
        return np.asarray(np.maximum(limits / LARGEST_INT8, np.finfo(dtype).tiny), np.float32)

    def _convert_to_int8(self, name: str) -> tuple[ir.TensorProtocol, np.ndarray]:
        """Return a weight in INT8 for a CPU, and the limits that have become 127."""
        values = self._wiring.read(name)
        if name == self._words:
            limits = abs(values).max()
        else:
            # Without VNNI, an x86 CPU adds the products of two adjacent rows in 16 bits, and clips the sum.
            limits = np.maximum(abs(values).max(0), abs(values[:-1:2] + values[1::2]).max(0, initial=0))
        return self._scratch.tensor(np.rint(values / self._scale(limits)).astype(np.int8)), limits

    def _convert_to_half(self, name: str) -> ir.TensorProtocol:
        return self._scratch.tensor(self._wiring.read(name).astype(np.float16))

    def _has_weight(self, node: ir.Node) -> bool:
        """Return whether this is the MatMul of a Linear layer in the backbone."""
        return node.op_type == "MatMul" and self._wiring.roles.get(name_of(node.inputs[1])) == 0

    def _after_bias(self, matmul: ir.Node) -> ir.Value:
        """Return the output of a MatMul's layer, which includes its bias if it has one."""
        reader, *others = matmul.successors()
        has_constant = any(name_of(value) in self._wiring.tensors for value in reader.inputs)
        if reader.op_type == "Add" and has_constant and not others:
            return reader.outputs[0]
        return matmul.outputs[0]

    def _feeds_matmul(self, node: ir.Node) -> bool:
        """Return whether the next MatMul's quantizer serves for this node's output, as in an MLP."""
        return any(
            self._has_weight(reader) or (reader.op_type in _ELEMENTWISE and self._feeds_matmul(reader))
            for reader in node.successors()
        )


def _add_pair(
    value: ir.Value | None, scale: list[ir.Value], result: ir.Value | None = None, **attributes: int
) -> ir.Value:
    """Add a Q node and a DQ node after `value`, and return the DQ node's output, which may be `result`."""
    tape = Tape(scale[0].graph)
    rounded = tape.op("QuantizeLinear", [value, *scale], attributes)
    return tape.op("DequantizeLinear", [rounded, *scale], attributes, output=result)
