"""An ONNX file as saved weights. Importing this needs neither Paddle nor the packages for ONNX."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from ..files import read_optional_json
from ..metadata import KEY, Metadata, config_metadata
from ..storage.weights import WEIGHT_FILES, SavedWeights, naming_read_errors
from .onnx_runtime import require_packages

# Indices and masks are no weights.
_NO_WEIGHTS = ("INT64", "BOOL", "STRING")


def onnx_file(path: Path) -> Path | None:
    """Return the ONNX file that `path` names, or the model.onnx of a folder that has no other weights."""
    if path.is_dir() and not any((path / name).is_file() for name in WEIGHT_FILES):
        path /= "model.onnx"
    if path.suffix.lower() == ".onnx" and path.is_file():
        return path
    return None


def open_onnx(path: Path) -> tuple[SavedWeights, dict[str, int | str], Metadata | None]:
    """Return a file's tensors, the roles that its graph gives them, and how the model was pruned."""
    require_packages("onnx_ir")
    import onnx_ir as ir
    from onnx_ir.passes.common import InlinePass

    from .onnx_wiring import Wiring

    with naming_read_errors(path):
        model = ir.load(path, "protobuf")
        if not (model.graph and model.opset_imports):
            raise ValueError("it has no complete graph")
        InlinePass()(model)
        wiring = Wiring(model.graph, path.parent)
        record = json.loads(model.metadata_props.get(KEY, "null"))

    def read(name: str) -> np.ndarray:
        with naming_read_errors(path):
            return wiring.read(name)

    saved = SavedWeights({}, {}, None)
    roles = {}
    for name, tensor in wiring.tensors.items():
        if tensor.dtype.name in _NO_WEIGHTS:
            continue
        # A quantized weight gets the name that it has in the record, if that is free.
        weight = name.removesuffix("_quantized")
        if weight in wiring.tensors:
            weight = name
        saved.tensors[weight] = partial(read, name)
        # One value is no matrix, however many axes it has.
        saved.shapes[weight] = () if tensor.size == 1 else tuple(cast(Iterable[int], tensor.shape))
        if name in wiring.roles:
            roles[weight] = wiring.roles[name]
    if record is not None:
        return saved, roles, config_metadata({KEY: record}, str(path))
    # The first release kept the settings beside the file.
    config = path.with_name("model_config.json")
    return saved, roles, config_metadata(read_optional_json(config), str(config))
