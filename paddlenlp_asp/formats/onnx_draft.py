"""An ONNX model that is being edited. Its weights lie in files, so a clone is cheap and any size works."""

import gc
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.convenience import create_value_mapping
from onnx_ir.external_data import convert_tensors_to_external
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxruntime import InferenceSession

from .onnx_runtime import open_session

# Shape inference reads small tensors, and cannot read them from a file.
_SMALL_BYTES = 1024
# Protobuf's limit is 2 GiB, and the nodes need some room too.
_LARGEST_FILE_BYTES = 2**31 - 2**24

# Importing PaddleNLP turns on the messages of all libraries.
logging.getLogger("onnx_ir").setLevel(logging.WARNING)


@dataclass
class Scratch:
    """The folder that holds the weights of some drafts. A draft is an `ir.Model` that refers to them."""

    folder: Path

    def tensor(self, values: np.ndarray) -> ir.TensorProtocol:
        """Return `values` as a tensor for a draft. A large one is moved to a file."""
        if values.nbytes < _SMALL_BYTES:
            return ir.tensor(values)
        return convert_tensors_to_external([ir.tensor(values)], self.folder, uuid4().hex)[0]

    def load(self, path: Path) -> ir.Model:
        """Return a draft that does not depend on the file `path`."""
        copy = self.folder / "loaded.onnx"
        _save_with_data_file(ir.load(path), copy)
        # A graph has reference cycles, which would keep the weights in memory.
        gc.collect()
        return ir.load(copy)

    def session_for(self, draft: ir.Model, names: Iterable[str]) -> InferenceSession:
        """Return a session whose only outputs are the values `names`."""
        draft = draft.clone()
        values = create_value_mapping(draft.graph)
        draft.graph.outputs[:] = [values[name] for name in names]
        tidy(draft)
        path = self.folder / f"{uuid4()}.onnx"
        ir.save(draft, path)
        return open_session(path)

    def save(self, draft: ir.Model, path: Path) -> None:
        """Write one file, or if that would be too large, `path` with the weights in one file beside it."""
        # A session may have mapped the old one, so that is not written over.
        Path(f"{path}_data").unlink(missing_ok=True)
        if sum(tensor.nbytes for tensor in draft.graph.initializers.tensors()) > _LARGEST_FILE_BYTES:
            _save_with_data_file(draft, path)
            return
        proto = ir.to_proto(draft)
        onnx.load_external_data_for_model(proto, str(self.folder))
        onnx.save(proto, path)


def _save_with_data_file(model: ir.Model, path: Path) -> None:
    ir.save(model, path, external_data=f"{path.name}_data", size_threshold_bytes=_SMALL_BYTES)


def set_initializer(graph: ir.Graph, name: str, tensor: ir.TensorProtocol) -> ir.Value:
    """Store `tensor` under `name`, in place of any that has this name, and return its value."""
    value = graph.initializers.setdefault(name, ir.val(name))
    value.const_value = tensor
    # The tensor has its own, which may be new.
    value.type = None
    value.shape = None
    return value


def detach(value: ir.Value) -> ir.Value:
    """Return a new value that takes over the name and the readers of `value`. A new node must produce it."""
    successor = ir.val(value.name, type=value.type, shape=value.shape)
    value.replace_all_uses_with(successor, replace_graph_outputs=True)
    value.name = f"{value.name}.detached"
    value.type = None
    value.shape = None
    return successor


def tidy(draft: ir.Model) -> None:
    """Put new nodes in order, and remove what no output depends on. onnxruntime would warn of each."""
    draft.graph.sort()
    RemoveUnusedNodesPass()(draft)
