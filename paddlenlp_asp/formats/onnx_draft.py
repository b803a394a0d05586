"""An ONNX model that is being edited. Its weights lie in files, so a copy is cheap and any size works."""

from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from .onnx_runtime import open_session
from .onnx_weights import all_nodes, subgraphs

# Shape inference reads small tensors, and cannot read them from a file.
_SMALL_BYTES = 1024
# Protobuf's limit is 2 GiB, and the nodes need some room too.
_LARGEST_FILE_BYTES = 2**31 - 2**24
_DATA_SUFFIX = "_data"


class Scratch:
    """The folder that holds the weights of some drafts. A draft is a `ModelProto` that refers to them."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._numbers = folder, count()

    def tensor(self, name: str, values: np.ndarray) -> Any:
        if values.nbytes <= _SMALL_BYTES:
            return numpy_helper.from_array(values, name)
        (path := self._folder / f"tensor-{next(self._numbers)}").write_bytes(
            np.ascontiguousarray(values).data
        )
        tensor = onnx.TensorProto(
            name=name, dims=values.shape, data_type=helper.np_dtype_to_tensor_dtype(values.dtype)
        )
        _point(tensor, path.name, 0, values.nbytes)
        return tensor

    def values(self, tensor: Any) -> np.ndarray:
        return numpy_helper.to_array(copy_of(tensor), str(self._folder))

    def load(self, path: Path) -> Any:
        model = onnx.load(path, load_external_data=False)
        tensors = [
            self.tensor(one.name, numpy_helper.to_array(copy_of(one), str(path.parent)))
            for one in model.graph.initializer
        ]
        set_all(model.graph.initializer, tensors)
        # Protobuf frees a message's memory only with the entire message.
        return copy_of(model)

    def file_of(self, draft: Any) -> Path:
        """Return a file that a runtime can open, for as long as this folder is there."""
        onnx.save(draft, path := self._folder / f"draft-{next(self._numbers)}.onnx")
        return path

    def showing(self, draft: Any, names: Iterable[str]) -> Any:
        """Return a session whose only outputs are the tensors `names`."""
        draft = copy_of(draft)
        set_all(draft.graph.output, map(helper.make_empty_tensor_value_info, names))
        remove_unused(draft.graph)
        return open_session(self.file_of(draft))

    def save(self, draft: Any, path: Path) -> None:
        """Write one file, or if that would be too large, `path` with the weights in one file beside it."""
        model, data = copy_of(draft), path.with_name(path.name + _DATA_SUFFIX)
        outside = list(filter(external_data_helper.uses_external_data, model.graph.initializer))
        sources = [self._folder / external_data_helper.ExternalDataInfo(one).location for one in outside]
        data.unlink(missing_ok=True)
        if sum(source.stat().st_size for source in sources) <= _LARGEST_FILE_BYTES:
            external_data_helper.load_external_data_for_model(model, str(self._folder))
        else:
            with data.open("wb") as file:
                for tensor, source in zip(outside, sources, strict=True):
                    _point(tensor, data.name, file.tell(), file.write(source.read_bytes()))
        onnx.save(model, path)


def _point(tensor: Any, file: str, offset: int, length: int) -> None:
    tensor.data_location = onnx.TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in {"location": file, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def copy_of(message: Any) -> Any:
    (copy := type(message)()).CopyFrom(message)
    return copy


def set_all(field: Any, messages: Iterable[Any]) -> None:
    copies = list(map(copy_of, messages))
    del field[:]
    field.extend(copies)


def new_node(kind: str, inputs: list[str], output: str, **settings: Any) -> Any:
    return helper.make_node(kind, inputs, [output], output, **settings)


def remove_unused(graph: Any) -> None:
    """Remove the nodes and tensors that no output depends on. onnxruntime would warn of each."""
    needed = {output.name for output in graph.output}
    for at, node in reversed(list(enumerate(graph.node))):
        if needed.isdisjoint(node.output):
            del graph.node[at]
        else:
            inner = (other for subgraph in subgraphs(node) for other in all_nodes(subgraph))
            needed.update(name for reader in (node, *inner) for name in (*reader.input, *reader.output))
    for entries in (graph.initializer, graph.value_info):
        for at in reversed([at for at, entry in enumerate(entries) if entry.name not in needed]):
            del entries[at]
