"""A BERT as a graph with batch and length left open: for Paddle Inference, and from that for ONNX."""

import inspect
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.static import InputSpec
from paddlenlp.transformers import PretrainedModel

from ..errors import ASPError
from ..masks.arrays import to_host
from ..models.config import is_encoder
from ..patches.outputs import main_output

_INPUTS = ("input_ids", "token_type_ids", "attention_mask")
# The first with LayerNormalization.
_OPSET = 17
_ERRORS_ONLY = 3
_LARGEST_ONNX_BYTES = 2**31


class _Graph(nn.Layer):
    def __init__(self, model: PretrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, token_type_ids: Any, attention_mask: Any) -> Any:
        return self.model(input_ids, token_type_ids=token_type_ids, attention_mask=attention_mask)


def require_onnx(dtype: str) -> None:
    if dtype == "bfloat16":
        raise ASPError("ONNX export has no bfloat16: use --dtype float16.")
    if not all(map(find_spec, ("paddle2onnx", "onnxruntime"))):
        raise ASPError("ONNX export needs paddle2onnx and onnxruntime: install this package as '.[onnx]'.")


def write_inference(model: PretrainedModel, folder: Path, dtype: str) -> None:
    """`dtype` is that of the stored weights. The predictor's precision_mode decides how they are computed."""
    takes_inputs = set(_INPUTS) <= inspect.signature(model.forward).parameters.keys()
    if not (is_encoder(model.config) and takes_inputs) or "MultipleChoice" in type(model).__name__:
        raise ASPError(
            f"Only BERT-like models export as a graph, not a {type(model).__name__}: use --format hf."
        )
    model.config.use_cache = False
    model.config.to_json_file(str(folder / "model_config.json"))
    graph = _Graph(model)
    graph.eval()
    inputs = [InputSpec([None, None], "int64", name) for name in _INPUTS]
    half = [layer for layer in model.sublayers() if isinstance(layer, nn.Linear) and dtype != "float32"]
    for layer in half:
        layer.to(dtype=dtype)
        layer.forward = _widening(layer)
    paddle.jit.save(paddle.jit.to_static(graph, inputs, full_graph=True, backend=None), str(folder / "model"))


def _widening(layer: nn.Layer) -> Any:
    def forward(x: Any) -> Any:
        bias = None if layer.bias is None else layer.bias.astype("float32")
        return nn.functional.linear(x, layer.weight.astype("float32"), bias)

    return forward


def write_onnx(model: PretrainedModel, folder: Path, dtype: str) -> None:
    import onnx
    import paddle2onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    if 4 * sum(int(one.size) for one in model.parameters()) >= _LARGEST_ONNX_BYTES:
        raise ASPError("The model is over 2 GiB, which one ONNX file cannot hold: use --format hf.")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        write_inference(model, Path(scratch), "float32")
        Path(scratch, "model_config.json").rename(folder / "model_config.json")
        try:
            data = paddle2onnx.export(
                f"{scratch}/model.json", f"{scratch}/model.pdiparams", opset_version=_OPSET
            )
        except UnboundLocalError:
            # It logs the cause, swallows it, and then stumbles.
            raise ASPError(f"paddle2onnx cannot convert this {type(model).__name__}.") from None
    graph = onnx.load_from_string(data)
    _weights_as_initializers(graph.graph)
    _name_outputs(graph.graph, model)
    if dtype == "float16":
        graph = convert_float_to_float16(graph, keep_io_types=True)
        OnnxModel(graph).topological_sort()
    onnx.save(graph, folder / "model.onnx")
    _check_onnx(folder / "model.onnx", model, 1e-3 if dtype == "float32" else 0.1)


def _weights_as_initializers(graph: Any) -> None:
    """paddle2onnx writes them as Constant nodes, where tools that look for sparse weights do not look."""
    for node in [one for one in graph.node if one.op_type == "Constant" and len(one.attribute[0].t.dims) > 1]:
        node.attribute[0].t.name = node.output[0]
        graph.initializer.append(node.attribute[0].t)
        graph.node.remove(node)


def _name_outputs(graph: Any, model: PretrainedModel) -> None:
    if model.base_model is model:
        names = ["last_hidden_state", "pooler_output"]
    else:
        names = (
            ["start_logits", "end_logits"]
            if "QuestionAnswering" in type(model).__name__
            else ["logits", "next_sentence_logits"]
        )
    new = {output.name: name for output, name in zip(graph.output, names, strict=False)}
    for output in graph.output:
        output.name = new.get(output.name, output.name)
    for ends in (ends for node in graph.node for ends in (node.input, node.output)):
        ends[:] = [new.get(name, name) for name in ends]


def _check_onnx(path: Path, model: PretrainedModel, tolerance: float) -> None:
    """Two converters stand between the model and the file, and neither checks what it computes."""
    import onnxruntime

    ids = np.arange(1, 9).reshape(2, 4) % model.config.vocab_size
    feed = dict(zip(_INPUTS, (ids, ids * 0, np.array([[1, 1, 1, 1], [1, 1, 1, 0]])), strict=True))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    found = session.run(None, {one.name: feed[one.name] for one in session.get_inputs()})[0]
    output: Any = main_output(model(**{name: paddle.to_tensor(value) for name, value in feed.items()}))
    expected = to_host(output)
    if not (gap := abs(found - expected).max()) <= tolerance * max(abs(expected).max(), 1):
        raise ASPError(f"The ONNX graph's output differs from the model's by {gap:.3g}, so it was not kept.")
