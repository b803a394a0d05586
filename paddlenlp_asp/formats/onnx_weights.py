"""The weights in an ONNX file, and what its graph does with each. It needs no Paddle."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ASPError
from ..files import read_optional_json
from ..metadata import KEY, Metadata, config_metadata
from ..storage.weights import WEIGHT_FILES, Reader, SavedWeights, naming_read_errors

EMBEDDING, HEAD = "embedding", "task head"
# For each operator that multiplies by a weight, the input that takes it.
_WEIGHT_INPUTS = {
    **dict.fromkeys(["MatMul", "FusedMatMul", "Gemm", "Conv", "Attention", "QAttention"], 1),
    **dict.fromkeys(["MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "ConvInteger"], 1),
    **dict.fromkeys(["QLinearMatMul", "QLinearConv", "QGemm"], 3),
}
# For each operator that takes a quantized weight, the input that has its zero point.
_ZERO_POINT_INPUTS = {
    "DequantizeLinear": 2,
    **dict.fromkeys(["MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul"], 3),
    **dict.fromkeys(["MatMulIntegerToFloat", "QLinearMatMul", "QLinearConv", "QGemm"], 5),
    "QAttention": 7,
}
_KEEP_ZEROS = ("Identity", "Cast", "QuantizeLinear", "DequantizeLinear", "Transpose")
_SUMS = ("Add", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization")


@dataclass(frozen=True)
class _View:
    """A stored tensor, as it arrives at a node."""

    name: str
    transposed: bool = False


class Wiring:
    """How a graph uses its stored tensors."""

    def __init__(self, graph: Any) -> None:
        self.tensors = dict(_stored_tensors(graph))
        self.roles: dict[str, int | str] = {}
        """By name, a layer's reduction axis, or the reason why a matrix need not be sparse."""
        self.zero_points: dict[str, tuple[str, int]] = {}
        """By name, a quantized tensor's zero point, and the axis along which that runs."""
        self._views = {name: _View(name) for name in self.tensors}
        for node in all_nodes(graph):
            self._follow(node)
        self._find_masked_tables(graph)
        if backbone := self._backbone(graph):
            self.roles |= {
                name: HEAD for name, role in self.roles.items() if role != EMBEDDING and name not in backbone
            }

    def _follow(self, node: Any) -> None:
        settings = {attribute.name: attribute.i for attribute in node.attribute}
        place = _WEIGHT_INPUTS.get(node.op_type, 0)
        if (view := self._views.get(_input(node, place))) is None:
            return
        rank, axis = len(self.tensors[view.name].dims), settings.get("axis", 1)
        if place and rank > 1:
            is_flipped = view.transposed != bool(settings.get("transB"))
            reduction = 1 if "Conv" in node.op_type else rank - 2 + is_flipped
            self.roles.setdefault(view.name, reduction)
            axis = int(not reduction)
        elif node.op_type in ("Gather", "GatherBlockQuantized") and rank == 2:
            self.roles[view.name] = EMBEDDING
        elif node.op_type in _KEEP_ZEROS:
            self._views[node.output[0]] = _View(view.name, view.transposed != (node.op_type == "Transpose"))
        # A float weight that the graph quantizes itself has its zeros as they are stored.
        if node.op_type in _ZERO_POINT_INPUTS and node.input[place] == view.name:
            self.zero_points[view.name] = _input(node, _ZERO_POINT_INPUTS[node.op_type]), axis

    def _find_masked_tables(self, graph: Any) -> None:
        """paddle2onnx looks rows up in the product of a table and a mask for its padding row."""
        tables = {node.input[0] for node in all_nodes(graph) if node.op_type == "Gather"}
        for node in all_nodes(graph):
            views = [self._views[name] for name in node.input if name in self._views]
            if node.op_type == "Mul" and node.output[0] in tables and len(views) == 2:
                self.roles |= {view.name: EMBEDDING for view in views if view.name not in self.roles}

    def _backbone(self, graph: Any) -> set[str]:
        """Return the weights that come before some residual connection. Those after the last are heads."""
        inputs = {given.name for given in graph.input} - self.tensors.keys()
        sources = {name: frozenset([name]) for name in (*inputs, *self.roles)}
        backbone: set[str] = set()
        for node in all_nodes(graph):
            found = [sources.get(name, frozenset()) for name in node.input]
            if node.op_type in _SUMS:
                fewer, more = sorted(found[:2], key=len)
                if fewer & inputs and fewer < more:
                    backbone |= more
            if node.op_type not in ("Shape", "Constant"):
                sources |= dict.fromkeys(node.output, frozenset().union(*found))
        return backbone


def onnx_file(path: Path) -> Path | None:
    """Return the ONNX file that `path` names, or the model.onnx of a folder that has no other weights."""
    if any((path / name).is_file() for name in WEIGHT_FILES):
        return None
    file = path / "model.onnx" if path.is_dir() else path
    return file if file.suffix.lower() == ".onnx" and file.is_file() else None


def open_onnx(path: Path) -> tuple[SavedWeights, dict[str, int | str], Metadata | None]:
    """Return a file's tensors, the roles that its graph gives them, and how the model was pruned."""
    if not find_spec("onnx"):
        raise ASPError("Reading an ONNX file needs the package onnx: pip install onnx")
    import onnx.inliner

    with naming_read_errors(path):
        model = onnx.load(path, "protobuf", load_external_data=False)
        if not (model.graph.node and model.opset_import):
            raise ValueError("it has no complete graph")
        wiring = Wiring((onnx.inliner.inline_local_functions(model) if model.functions else model).graph)
        stored = {entry.key: json.loads(entry.value) for entry in model.metadata_props if entry.key == KEY}
    # Indices and masks are no weights.
    others = (onnx.TensorProto.INT64, onnx.TensorProto.BOOL, onnx.TensorProto.STRING)
    names = {
        name: _unquantized_name(name, wiring)
        for name, tensor in wiring.tensors.items()
        if tensor.data_type not in others
    }
    tensors: dict[str, Reader] = {names[name]: partial(_read, path, wiring, name) for name in names}
    shapes = {names[name]: _shape(wiring.tensors[name]) for name in names}
    roles = {names[name]: role for name, role in wiring.roles.items() if name in names}
    # The first release kept the settings beside the file.
    source = path if stored else path.with_name("model_config.json")
    metadata = config_metadata(stored or read_optional_json(source), str(source))
    return SavedWeights(tensors, shapes, None), roles, metadata


def _shape(tensor: Any) -> tuple[int, ...]:
    """One value is no matrix, however many axes it has."""
    return tuple(tensor.dims) if math.prod(tensor.dims) != 1 else ()


def _unquantized_name(name: str, wiring: Wiring) -> str:
    plain = name.removesuffix("_quantized")
    return name if plain in wiring.tensors else plain


def _read(path: Path, wiring: Wiring, name: str) -> np.ndarray:
    """Read a tensor. A quantized one is shifted by its zero point, so that its zeros are 0."""
    from onnx import TensorProto, numpy_helper

    def values(name: str) -> np.ndarray:
        # Reading external data would leave it in the original.
        (tensor := TensorProto()).CopyFrom(wiring.tensors[name])
        return numpy_helper.to_array(tensor, str(path.parent))

    with naming_read_errors(path):
        array, (zero_point, axis) = values(name), wiring.zero_points.get(name, ("", 0))
        if array.size == 1:
            # Attention masks are filled with an infinite scalar.
            return np.nan_to_num(np.float32(array).reshape(1), nan=np.nan)
        if zero_point not in wiring.tensors or not (zeros := values(zero_point)).any():
            return array
        shape = [-1 if at == axis % array.ndim else 1 for at in range(array.ndim)]
        return array - zeros.reshape(shape)


def _input(node: Any, place: int) -> str:
    return node.input[place] if place < len(node.input) else ""


def subgraphs(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(graph: Any) -> Iterator[Any]:
    """Yield the nodes in the order in which they run, with those of branches and loops."""
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_nodes(inner)
        yield node


def _stored_tensors(graph: Any) -> Iterator[tuple[str, Any]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            yield node.output[0], node.attribute[0].t
        for inner in subgraphs(node):
            yield from _stored_tensors(inner)
