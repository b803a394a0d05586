"""An ONNX graph with each Linear layer of its backbone in INT8. A weight's zeros stay zeros.

Each input has one static scale, after its large channels have been shrunk. Each output channel of a weight
has a scale of its own. One form cannot serve both targets, so there is a class for each.
"""

from abc import ABC, abstractmethod

import numpy as np
import onnx_ir as ir
from onnx_ir.tape import Tape

from ..errors import ASPError
from ..tasks.batches import Batch
from .activation_ranges import channel_peaks, measure_extremes, smoothing_factors
from .half import convert_to_half
from .onnx_draft import Scratch, detach, set_initializer, tidy
from .onnx_wiring import EMBEDDING, Wiring, name_of

_LARGEST_INT8 = 127
_LARGEST_UINT8 = 255
_OVERFLOW_BATCHES = 2


class Int8Graph(ABC):
    """Quantizes a float32 draft in place.

    Attributes:
        layers: By the name of each weight to quantize, its MatMuls. A shared weight has several.
    """

    def __init__(self, draft: ir.Model, scratch: Scratch) -> None:
        self._draft = draft
        self._scratch = scratch
        self._wiring = Wiring(draft.graph, scratch.folder)
        self._op = Tape(draft.graph).op
        self.layers: dict[str, list[ir.Node]] = {}
        # The weights that read one input, as those of attention do, share its factors and its scale.
        self._readers: dict[str, list[str]] = {}
        for node in draft.graph:
            if node.op_type == "MatMul" and self._wiring.roles.get(name_of(node.inputs[1])) == 0:
                source, weight = map(name_of, node.inputs)
                if weight not in self.layers:
                    self._readers.setdefault(source, []).append(weight)
                self.layers.setdefault(weight, []).append(node)
        if not self.layers:
            raise ASPError("The model's graph has no MatMul with a weight, so nothing can be quantized.")

    def quantize(self, batches: list[Batch]) -> None:
        """Calibrate on `batches`, and rewrite the draft."""
        measured = {name for weight in self.layers for name in self._measured_values(weight)}
        self._extremes = measure_extremes(self._scratch.session_for(self._draft, measured), batches)
        for source, weights in self._readers.items():
            nodes = [node for weight in weights for node in self.layers[weight]]
            extremes = np.vstack([self._extremes[name_of(node.inputs[0])] for node in nodes])
            factors = smoothing_factors(extremes)
            inverse = self._store(f"{source}_smoothing", 1 / factors)
            scale = self._input_scale(source, extremes / factors)
            smoothed = {node.inputs[0]: self._op("Mul", [node.inputs[0], inverse]) for node in nodes}
            for node in nodes:
                # onnxruntime rewrites a graph in which products share a quantizer, even if told to leave it.
                node.replace_input_with(0, self._op("QuantizeLinear", [smoothed[node.inputs[0]], *scale]))
            for weight in weights:
                self._quantize_layer(weight, self._wiring.read(weight) * factors[:, None], scale)
        tidy(self._draft)
        self._finish(batches)

    def _measured_values(self, weight: str) -> list[str]:
        """Return the names of the activations whose ranges a layer needs."""
        return [name_of(node.inputs[0]) for node in self.layers[weight]]

    @abstractmethod
    def _input_scale(self, name: str, extremes: np.ndarray) -> list[ir.Value]:
        """Store and return the scale and the zero point of an input."""

    @abstractmethod
    def _quantize_layer(self, weight: str, values: np.ndarray, input_scale: list[ir.Value]) -> None:
        """Make a weight's MatMuls multiply their inputs, which are quantized already, by `values`."""

    @abstractmethod
    def _finish(self, batches: list[Batch]) -> None:
        """Convert what lies outside the Linear layers."""

    def _store(self, name: str, values: np.ndarray | np.generic) -> ir.Value:
        return set_initializer(self._draft.graph, name, self._scratch.tensor(np.asarray(values)))


class CpuGraph(Int8Graph):
    """Float32 around integer products, in standard operators that onnxruntime fuses with the bias."""

    def _input_scale(self, name: str, extremes: np.ndarray) -> list[ir.Value]:
        # With a zero point, an input that is hardly ever negative, as after GELU, gains a bit.
        step = np.ptp(extremes) / np.float32(_LARGEST_UINT8)
        zero_point = np.uint8(np.rint(-extremes.min() / step))
        return [self._store(f"{name}_scale", step), self._store(f"{name}_zero_point", zero_point)]

    def _quantize_layer(self, weight: str, values: np.ndarray, input_scale: list[ir.Value]) -> None:
        # Without VNNI, an x86 CPU adds the products of two adjacent rows in 16 bits, and clips the sum.
        steps = _steps_of(np.vstack([values, values[:-1:2] + values[1::2]]), np.float32)
        matrix = self._store_rounded(weight, values / steps)
        scale = self._store(f"{weight}_scale", steps)
        step, zero_point = input_scale
        # The fusion looks for a product of two scales. A constant one would be folded away before it looks.
        step = self._op("DequantizeLinear", [self._store("uint8_one", np.uint8(1)), step])
        for node in self.layers[weight]:
            product = self._op("MatMulInteger", [node.inputs[0], matrix, zero_point])
            self._dequantize(product, self._op("Mul", [step, scale]), detach(node.outputs[0]))

    def _finish(self, batches: list[Batch]) -> None:
        """Store the word embedding, which is the largest table, in INT8, with a scale for each row."""
        tables = [name for name, role in self._wiring.roles.items() if role == EMBEDDING]
        name = max(tables, key=lambda name: self._wiring.tensors[name].size)
        gather, *others = self._draft.graph.initializers[name].consumers()
        # A table that the head shares would be dequantized in full for every batch.
        if gather.op_type == "Gather" and not others:
            values = self._wiring.read(name)
            steps = _steps_of(values.T, np.float32)
            gather.replace_input_with(0, self._store_rounded(name, values / steps[:, None]))
            ids = self._op("Unsqueeze", [gather.inputs[1], self._store("last_axis", np.array([-1]))])
            scale = self._op("Gather", [self._store(f"{name}_scale", steps), ids])
            self._dequantize(gather.outputs[0], scale, detach(gather.outputs[0]))
            tidy(self._draft)

    def _store_rounded(self, name: str, values: np.ndarray) -> ir.Value:
        return self._store(f"{name}_quantized", np.rint(values).astype(np.int8))

    def _dequantize(self, integers: ir.Value, scale: ir.Value, result: ir.Value) -> None:
        self._op("Mul", [self._op("Cast", [integers], {"to": ir.DataType.FLOAT}), scale], output=result)


class TensorRTGraph(Int8Graph):
    """Float16 around symmetric Q/DQ nodes. A sparse INT8 kernel needs its output in INT8 too."""

    def _measured_values(self, weight: str) -> list[str]:
        return super()._measured_values(weight) + self._outputs_of(weight)

    def _input_scale(self, name: str, extremes: np.ndarray) -> list[ir.Value]:
        return self._symmetric_scale(name, _steps_of(extremes.ravel(), np.float16))

    def _quantize_layer(self, weight: str, values: np.ndarray, input_scale: list[ir.Value]) -> None:
        # An activation has only one scale. So the layer computes each channel in units of its own step.
        outputs = np.vstack([self._extremes[name] for name in self._outputs_of(weight)])
        steps = _steps_of(channel_peaks(outputs)[None], np.float16)
        output_scale = self._symmetric_scale("unit", np.float32(1))
        values = values / steps
        # TensorRT rounds the weight itself, and NVIDIA's tools look for the pattern in float weights.
        scale = self._symmetric_scale(weight, _steps_of(values, np.float16))
        matrix = self._rounded(self._store(weight, values), scale, axis=1)
        for node in self.layers[weight]:
            node.replace_input_with(0, self._op("DequantizeLinear", [node.inputs[0], *input_scale]))
            node.replace_input_with(1, matrix)
            last = self._last_node(node)
            if last is not node:
                bias = name_of(last.inputs[1])
                self._store(bias, self._wiring.read(bias) / steps)
            result = detach(last.outputs[0])
            rounded = self._rounded(last.outputs[0], output_scale)
            self._op("Mul", [rounded, self._store(f"{weight}_output_scale", steps)], output=result)

    def _finish(self, batches: list[Batch]) -> None:
        convert_to_half(self._draft, self._scratch, batches[:_OVERFLOW_BATCHES])

    def _outputs_of(self, weight: str) -> list[str]:
        return [name_of(self._last_node(node).outputs[0]) for node in self.layers[weight]]

    def _last_node(self, matmul: ir.Node) -> ir.Node:
        """Return the node that adds the bias to a MatMul, or the MatMul if it has none."""
        reader, *others = matmul.successors()
        if reader.op_type == "Add" and name_of(reader.inputs[1]) in self._wiring.tensors and not others:
            return reader
        return matmul

    def _symmetric_scale(self, name: str, steps: np.ndarray | np.generic) -> list[ir.Value]:
        zero_point = np.zeros_like(steps, np.int8)
        return [self._store(f"{name}_scale", steps), self._store(f"{name}_zero_point", zero_point)]

    def _rounded(self, value: ir.Value, scale: list[ir.Value], **attributes: int) -> ir.Value:
        """Add a Q node and a DQ node after `value`, and return the DQ node's output."""
        integers = self._op("QuantizeLinear", [value, *scale], attributes)
        return self._op("DequantizeLinear", [integers, *scale], attributes)


def _steps_of(values: np.ndarray, dtype: type[np.floating]) -> np.ndarray:
    """Return the scale of each column of `values`. It must not round to zero in the graph's `dtype`."""
    return np.maximum(abs(values).max(0) / _LARGEST_INT8, np.finfo(dtype).tiny).astype(np.float32)
