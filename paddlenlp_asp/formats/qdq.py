"""An ONNX graph in INT8, in the form that TensorRT takes: Q/DQ nodes, symmetric, with weights per channel."""

import logging
import math
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, quantize_static

from ..errors import ASPError
from .activation_ranges import LARGEST_INT8
from .onnx import remove_unused
from .onnx_weights import EMBEDDING, Wiring


class QDQGraph:
    """A graph's word embedding and its backbone's MatMuls. Heads, norms and attention stay in float."""

    def __init__(self, source: Path, example: dict[str, np.ndarray]) -> None:
        self._float = onnx.load(source)
        graph = self._float.graph
        wiring, readers = Wiring(graph), Counter(name for node in graph.node for name in node.input)
        self._matmuls: dict[str, list[Any]] = defaultdict(list)
        for node in graph.node:
            if node.op_type == "MatMul" and wiring.roles.get(node.input[1]) == 0:
                self._matmuls[node.input[0]].append(node)
        if not self._matmuls:
            raise ASPError("The model's graph has no MatMul with a weight, so nothing can be quantized.")
        self.weights = {name: [node.input[1] for node in nodes] for name, nodes in self._matmuls.items()}
        """By the name of each activation that needs a range, the weights that it is multiplied by."""
        tables = [name for name, role in wiring.roles.items() if role == EMBEDDING]
        words = max(tables, key=lambda name: math.prod(wiring.tensors[name].dims), default="")
        lookups = [node for node in graph.node if node.op_type == "Gather" and node.input[0] == words]
        # A table that the head shares would be dequantized in full for every batch.
        self._tables = lookups if readers[words] == 1 else []
        self._add_private_inputs()
        self._quantized = self._quantize(source.parent, example)
        remove_unused(self._quantized.graph)
        self._allow_integer_kernels(self._quantized.graph)

    def showing_activations(self) -> bytes:
        """Return the float model, with the activations as its only outputs."""
        model = _copy(self._float)
        del model.graph.output[:]
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, self._matmuls))
        remove_unused(model.graph)
        return model.SerializeToString()

    def with_ranges(self, ranges: dict[str, float]) -> bytes:
        """Return the quantized model. The MatMuls of an activation without a range stay in float."""
        model = _copy(self._quantized)
        nodes = {node.name: node for node in model.graph.node}
        scales = {n.input[0]: n.input[1] for n in model.graph.node if n.op_type == "QuantizeLinear"}
        tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        for name, matmuls in self._matmuls.items():
            for matmul in matmuls:
                if name in ranges:
                    scale = tensors[scales[matmul.input[0]]]
                    value = np.array(ranges[name] / LARGEST_INT8, np.float32)
                    scale.CopyFrom(onnx.numpy_helper.from_array(value, scale.name))
                else:
                    nodes[matmul.name].input[:] = name, f"{matmul.input[1]}.float32"
        left = {weight for name, weights in self.weights.items() if name not in ranges for weight in weights}
        self._add_half_weights(model.graph, left)
        remove_unused(model.graph)
        return model.SerializeToString()

    def _add_half_weights(self, graph: Any, names: set[str]) -> None:
        """Store these in float16, which runtimes widen once. Given INT8, onnxruntime rounds the input too."""
        for tensor in (tensor for tensor in self._float.graph.initializer if tensor.name in names):
            half = onnx.numpy_helper.to_array(tensor).astype(np.float16)
            graph.initializer.append(onnx.numpy_helper.from_array(half, tensor.name))
            wide = f"{tensor.name}.float32"
            graph.node.insert(
                0, onnx.helper.make_node("Cast", [tensor.name], [wide], wide, to=onnx.TensorProto.FLOAT)
            )

    def _add_private_inputs(self) -> None:
        """Give each MatMul a copy of its input, so that the quantizer leaves the residual stream alone."""
        graph = self._float.graph
        for name, nodes in self._matmuls.items():
            for node in nodes:
                node.input[0] = f"{node.name}.input"
                graph.node.insert(
                    list(graph.node).index(node),
                    onnx.helper.make_node("Identity", [name], [node.input[0]], node.input[0]),
                )

    def _quantize(self, folder: Path, example: dict[str, np.ndarray]) -> Any:
        """Return the model with its final weights and nodes. Its ranges are only those of the example."""
        nodes = [node for group in (*self._matmuls.values(), self._tables) for node in group]
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            onnx.save(self._float, path := Path(scratch, "model.onnx"))
            # It advises a preprocessing that would fuse the nodes into some that only onnxruntime has.
            disabled = logging.root.manager.disable
            logging.disable(max(disabled, logging.WARNING))
            try:
                quantize_static(
                    path,
                    path,
                    _OneBatch({given.name: example[given.name] for given in self._float.graph.input}),
                    per_channel=True,
                    op_types_to_quantize=["MatMul", "Gather"],
                    nodes_to_quantize=[node.name for node in nodes],
                    extra_options={
                        "ActivationSymmetric": True,
                        "WeightSymmetric": True,
                        "OpTypesToExcludeOutputQuantization": ["MatMul"],
                    },
                )
            finally:
                logging.disable(disabled)
            return onnx.load(path)

    def _allow_integer_kernels(self, graph: Any) -> None:
        """Make two changes that alter no value, without which onnxruntime on x86 computes in float."""
        readers = {node.input[0]: node for node in graph.node if node.input}
        # It merges equal Q nodes, and then has no integer kernel for one that several MatMuls share.
        # A Q node with one scale ignores its axis, so that can tell them apart.
        for nodes in self._matmuls.values():
            for axis, node in enumerate(nodes[:3]):
                readers[node.input[0]].attribute.append(onnx.helper.make_attribute("axis", axis))
        # Given a zero point, it makes the looked-up rows unsigned, and then dequantizes the entire table.
        for node in self._tables:
            del readers[readers[node.output[0]].output[0]].input[2]


class _OneBatch(CalibrationDataReader):
    def __init__(self, batch: dict[str, np.ndarray]) -> None:
        self._batches = iter([batch])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._batches, None)


def _copy(model: Any) -> Any:
    (copy := onnx.ModelProto()).CopyFrom(model)
    return copy
