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
    """Write the graph with weights in `dtype`. The predictor's precision_mode decides how it computes."""
    kind = type(model).__name__
    takes_inputs = set(_INPUTS) <= inspect.signature(model.forward).parameters.keys()
    if not (is_encoder(model.config) and takes_inputs) or "MultipleChoice" in kind:
        raise ASPError(f"Only BERT-like models export as a graph, not a {kind}: use --format hf.")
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

    if 4 * sum(int(weight.size) for weight in model.parameters()) >= _LARGEST_ONNX_BYTES:
        raise ASPError("The model is over 2 GiB, which one ONNX file cannot hold: use --format hf.")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        write_inference(model, Path(scratch), "float32")
        Path(scratch, "model_config.json").rename(folder / "model_config.json")
        try:
            # Opset 17 is the first with LayerNormalization.
            data = paddle2onnx.export(f"{scratch}/model.json", f"{scratch}/model.pdiparams", opset_version=17)
        except UnboundLocalError:
            # It logs the real error, swallows it, and then fails with this one.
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
    """Turn paddle2onnx's Constant nodes into initializers, where tools look for sparse weights."""
    for node in [n for n in graph.node if n.op_type == "Constant" and len(n.attribute[0].t.dims) > 1]:
        node.attribute[0].t.name = node.output[0]
        graph.initializer.append(node.attribute[0].t)
        graph.node.remove(node)


def _name_outputs(graph: Any, model: PretrainedModel) -> None:
    if model.base_model is model:
        names = ["last_hidden_state", "pooler_output"]
    elif "QuestionAnswering" in type(model).__name__:
        names = ["start_logits", "end_logits"]
    else:
        names = ["logits", "next_sentence_logits"]
    new = {output.name: name for output, name in zip(graph.output, names, strict=False)}
    for output in graph.output:
        output.name = new.get(output.name, output.name)
    for ends in (ends for node in graph.node for ends in (node.input, node.output)):
        ends[:] = [new.get(name, name) for name in ends]


def _check_onnx(path: Path, model: PretrainedModel, tolerance: float) -> None:
    """Compare the graph's output with the model's, because neither of the two converters does."""
    import onnxruntime

    ids = np.arange(1, 9).reshape(2, 4) % model.config.vocab_size
    feed = dict(zip(_INPUTS, (ids, ids * 0, np.array([[1, 1, 1, 1], [1, 1, 1, 0]])), strict=True))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    found = session.run(None, {arg.name: feed[arg.name] for arg in session.get_inputs()})[0]
    output: Any = main_output(model(**{name: paddle.to_tensor(value) for name, value in feed.items()}))
    expected = to_host(output)
    if not (gap := abs(found - expected).max()) <= tolerance * max(abs(expected).max(), 1):
        raise ASPError(f"The ONNX graph's output differs from the model's by {gap:.3g}, so it was not kept.")
