"""An encoder as an ONNX file, converted from its graph for Paddle Inference."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddlenlp.transformers import PretrainedModel

from ..errors import ASPError, summary
from ..evaluation.comparison import Batch
from ..evaluation.scores import Runner
from ..metadata import KEY, model_metadata
from ..runtime.outputs import predictions
from ..tasks.base import Outputs
from .graph import check_output, probe, write_graph
from .onnx_weights import all_nodes, subgraphs

_ERRORS_ONLY = 3
_LARGEST_ONNX_BYTES = 2**31


def require_onnx(dtype: str | None) -> None:
    if dtype == "bfloat16":
        raise ASPError("ONNX export has no bfloat16: use --dtype float16.")
    if not all(map(find_spec, ("paddle2onnx", "onnxruntime"))):
        raise ASPError("ONNX export needs paddle2onnx and onnxruntime: install this package as '.[onnx]'.")


def write_onnx(model: PretrainedModel, folder: Path, dtype: str) -> None:
    import onnx
    import paddle2onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    if 4 * sum(int(weight.size) for weight in model.parameters()) >= _LARGEST_ONNX_BYTES:
        raise ASPError("The model is over 2 GiB, which one ONNX file cannot hold: use --format hf.")
    feed, expected = probe(model)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        write_graph(model, Path(scratch), "float32")
        Path(scratch, "model_config.json").rename(folder / "model_config.json")
        try:
            # Opset 17 is the first with LayerNormalization.
            with _printing_to_stderr():
                data = paddle2onnx.export(
                    f"{scratch}/model.json", f"{scratch}/model.pdiparams", opset_version=17
                )
        except UnboundLocalError:
            # It logs the real error, swallows it, and then fails with this one.
            raise ASPError(f"paddle2onnx cannot convert this {type(model).__name__}.") from None
    graph = onnx.load_from_string(data)
    remove_unused(graph.graph)
    _weights_as_initializers(graph.graph)
    _name_outputs(graph.graph, model)
    # With the checkpoint's names and its record, `verify` needs nothing but this file.
    _rename(graph.graph, {weight.name: name for name, weight in model.named_parameters()})
    if metadata := model_metadata(model):
        graph.metadata_props.add(key=KEY, value=json.dumps(metadata.to_dict()))
    if dtype == "float16":
        graph = convert_float_to_float16(graph, keep_io_types=True)
        OnnxModel(graph).topological_sort()
    onnx.save(graph, folder / "model.onnx")
    check_output(run_onnx(open_session(folder / "model.onnx"), feed)[0], expected, dtype)


def open_session(model: Path | bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_onnx(session: Any, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
    return session.run(None, {given.name: feed[given.name] for given in session.get_inputs()})


def feed_of(batch: Batch) -> Batch:
    """Add what a graph needs although a tokenizer leaves it out. A batch without a mask has no padding."""
    ones = np.ones_like(batch["input_ids"])
    return {"attention_mask": ones, "token_type_ids": 0 * ones} | batch


def onnx_runner(model: Path | bytes) -> Runner:
    """Return a function that gives for a batch what the model's own `forward` would."""
    with _naming_runtime_errors(model):
        session = open_session(model)

    def run(batch: Batch) -> Outputs:
        with _naming_runtime_errors(model):
            outputs = run_onnx(session, feed_of(batch))
        return predictions(list(map(paddle.to_tensor, outputs)))

    return run


@contextmanager
def _naming_runtime_errors(model: Path | bytes) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # onnxruntime's errors share no class
        name = "the graph" if isinstance(model, bytes) else model
        raise ASPError(f"onnxruntime cannot run {name}: {summary(error)}") from error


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


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Keep what compiled code prints out of the command's result."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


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
    _rename(graph, {output.name: name for output, name in zip(graph.output, names, strict=False)})


def _rename(graph: Any, new: dict[str, str]) -> None:
    for entry in (*graph.output, *graph.initializer, *graph.value_info):
        entry.name = new.get(entry.name, entry.name)
    for ends in (ends for node in graph.node for ends in (node.input, node.output)):
        ends[:] = [new.get(name, name) for name in ends]
