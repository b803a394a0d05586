"""An ONNX graph in INT8: Q/DQ nodes, symmetric, with a scale for each output channel of a weight.

One form cannot serve both targets. A CPU is fastest with float32 around its integer kernels. TensorRT's
sparse kernels need float16 there, or a quantized output.
"""

import math
from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np
from onnx import TensorProto

from ..errors import ASPError
from .activation_ranges import LARGEST_INT8
from .onnx_draft import Scratch, copy_of, new_node, remove_unused, set_all
from .onnx_weights import EMBEDDING, Wiring

Ranges = dict[str, float]
"""The range of each activation that is quantized. The others stay in float."""

# TensorRT can do these on a product before it quantizes it.
_ELEMENTWISE = ("Identity", "Add", "Mul", "Div", "Erf", "Gelu", "Relu", "Tanh", "Sigmoid", "Softplus")
_SMALLEST_SCALE = np.finfo(np.float16).tiny


class QDQGraph:
    """The backbone's MatMuls, and for a CPU the word embedding. Heads, norms and attention stay in float."""

    def __init__(self, draft: Any, scratch: Scratch, for_tensorrt: bool) -> None:
        self._draft, self._scratch, self._for_tensorrt = draft, scratch, for_tensorrt
        self._wiring, self._readers = Wiring(draft.graph), defaultdict[str, list[Any]](list)
        self._stored = cache(self._store)
        for node in draft.graph.node:
            for name in node.input:
                self._readers[name].append(node)
        matmuls = list(filter(self._has_weight, draft.graph.node))
        if not matmuls:
            raise ASPError("The model's graph has no MatMul with a weight, so nothing can be quantized.")
        self.weights = {
            node.input[0]: [one.input[1] for one in matmuls if one.input[0] == node.input[0]]
            for node in matmuls
        }
        """By the name of each input that needs a range, the weights that it is multiplied by."""
        self.outputs = {
            self._after_bias(node): node for node in matmuls if for_tensorrt and not self._reaches_input(node)
        }
        """By the name of each output that needs a range, its MatMul."""
        tables = [name for name, role in self._wiring.roles.items() if role == EMBEDDING]
        words = max(tables, key=lambda name: math.prod(self._wiring.tensors[name].dims), default="")
        # A table that the head shares would be dequantized in full for every batch.
        self._table = words if len(self._readers[words]) == 1 and not for_tensorrt else None

    def with_ranges(self, ranges: Ranges) -> Any:
        """Return the quantized draft, in float32. The MatMuls of an input without a range stay in float."""
        model, nodes = copy_of(self._draft), list[Any]()
        self._tensors = {tensor.name: tensor for tensor in self._draft.graph.initializer}
        for node in model.graph.node:
            if self._has_weight(node):
                nodes += self._before_matmul(node, ranges.get(node.input[0]))
            nodes.append(node)
            if node.op_type == "Gather" and node.input[0] == self._table:
                # Given a zero point, onnxruntime would dequantize the entire table.
                node.input[0], scale, _ = self._add(*self._stored(node.input[0], "table"))
                nodes.append(new_node("DequantizeLinear", [f"{node.output[0]}.rows", scale], node.output[0]))
                node.output[0] += ".rows"
            elif (
                (name := node.output[0]) in ranges
                and name in self.outputs
                and self.outputs[name].input[0] in ranges
            ):
                node.output[0] += ".float"
                nodes += self._pair(node.output[0], name, self._scale(name, ranges[name]))
        set_all(model.graph.node, nodes)
        set_all(model.graph.initializer, self._tensors.values())
        remove_unused(model.graph)
        return model

    def _before_matmul(self, node: Any, limit: float | None) -> list[Any]:
        """Return the nodes that make the MatMul's own inputs, which leave the residual stream in float."""
        source, weight = node.input
        own_source, own_weight = f"{node.output[0]}.input", f"{node.output[0]}.weight"
        if limit is None and self._for_tensorrt:
            return []
        node.input[1] = own_weight
        if limit is None:
            # Given an INT8 weight, onnxruntime would round the input too.
            return [
                new_node("Cast", self._add(*self._stored(weight, "half")), own_weight, to=TensorProto.FLOAT)
            ]
        node.input[0], scale = own_source, self._scale(source, limit)
        values, *scales = self._add(*self._stored(weight, "int8"))
        if self._for_tensorrt:
            # TensorRT rounds the weight itself, and NVIDIA's tools look for the pattern in float weights.
            return self._pair(source, own_source, scale) + self._pair(weight, own_weight, scales, axis=1)
        # onnxruntime merges equal Q nodes, and then has no integer kernel for one that several MatMuls share.
        # A Q node with one scale ignores its axis, so that can tell them apart.
        nodes = self._pair(source, own_source, scale, axis=self.weights[source].index(weight) % 3)
        return [*nodes, new_node("DequantizeLinear", [values, *scales], own_weight, axis=1)]

    def _pair(self, source: str, result: str, scale: list[str], **axis: int) -> list[Any]:
        return [
            new_node("QuantizeLinear", [source, *scale], f"{result}.int8", **axis),
            new_node("DequantizeLinear", [f"{result}.int8", *scale], result, **axis),
        ]

    def _scale(self, name: str, limit: float) -> list[str]:
        return self._add(*self._scale_tensors(name, np.array(limit / LARGEST_INT8)))

    def _scale_tensors(self, name: str, scales: np.ndarray) -> list[Any]:
        least = _SMALLEST_SCALE if self._for_tensorrt else np.finfo(np.float32).tiny
        return [
            self._scratch.tensor(f"{name}_scale", np.asarray(np.maximum(scales, least), np.float32)),
            self._scratch.tensor(f"{name}_zero_point", np.zeros(scales.shape, np.int8)),
        ]

    def _add(self, *tensors: Any) -> list[str]:
        self._tensors |= {tensor.name: tensor for tensor in tensors}
        return [tensor.name for tensor in tensors]

    def _store(self, name: str, kind: str) -> list[Any]:
        """Return a weight in float16, or in INT8 with its scale and its zero point."""
        values = self._scratch.values(self._wiring.tensors[name])
        if kind == "half":
            return [self._scratch.tensor(name, values.astype(np.float16))]
        limits = abs(values).max(None if kind == "table" else 0)
        if kind == "int8" and not self._for_tensorrt:
            # Without VNNI, an x86 CPU adds the products of two adjacent rows in 16 bits, and clips the sum.
            limits = np.maximum(limits, abs(values[:-1:2] + values[1::2]).max(0, initial=0))
        scale, zero = self._scale_tensors(name, np.asarray(limits / LARGEST_INT8))
        rounded = np.rint(values / self._scratch.values(scale)).astype(np.int8)
        return [self._scratch.tensor(f"{name}_quantized", rounded), scale, zero]

    def _has_weight(self, node: Any) -> bool:
        return node.op_type == "MatMul" and self._wiring.roles.get(node.input[1]) == 0

    def _after_bias(self, node: Any) -> str:
        first, *others = self._readers[node.output[0]]
        is_bias = (
            first.op_type == "Add"
            and not others
            and any(name in self._wiring.tensors for name in first.input)
        )
        return first.output[0] if is_bias else node.output[0]

    def _reaches_input(self, node: Any) -> bool:
        """Return whether the next MatMul's quantizer serves for this node's output, as in an MLP."""
        following = (one for one in self._readers[node.output[0]] if one.op_type in _ELEMENTWISE)
        return node.output[0] in self.weights or any(map(self._reaches_input, following))
