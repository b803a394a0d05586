"""An encoder as a graph for Paddle Inference, with its batch size and length left open."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import inference, nn
from paddle.static import InputSpec
from paddlenlp.transformers import PretrainedModel

from ..errors import ASPError, summary
from ..masks.arrays import to_host
from ..models.config import is_encoder, text_inputs
from ..patches.graphs import fix_for_graph
from ..runtime.outputs import main_output


class _Graph(nn.Layer):
    def __init__(self, model: PretrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, token_type_ids: Any, attention_mask: Any) -> Any:
        return self.model(input_ids, token_type_ids=token_type_ids, attention_mask=attention_mask)


class _GraphWithoutSegments(_Graph):
    def forward(self, input_ids: Any, attention_mask: Any) -> Any:  # type: ignore[override]
        return self.model(input_ids, attention_mask=attention_mask)


def can_be_a_graph(model_class: Any, config: Any) -> bool:
    names = inspect.signature(model_class.forward).parameters.keys()
    takes_text = {"input_ids", "attention_mask"} <= names and "decoder_input_ids" not in names
    return is_encoder(config) and takes_text and "MultipleChoice" not in model_class.__name__


@contextmanager
def naming_conversion_errors(model: PretrainedModel) -> Iterator[None]:
    try:
        yield
    except (ASPError, OSError, MemoryError):
        raise
    except Exception as error:  # a model's own code may raise anything on a graph's symbolic shapes
        raise ASPError(f"This {type(model).__name__} cannot become a graph: {summary(error)}") from error


def write_inference(model: PretrainedModel, folder: Path, dtype: str) -> None:
    feed, expected = probe(model)
    write_graph(model, folder, dtype)
    config = inference.Config(str(folder / "model.json"), str(folder / "model.pdiparams"))
    config.disable_glog_info()
    found = inference.create_predictor(config).run([paddle.to_tensor(values) for values in feed.values()])
    check_output(to_host(found[0]), expected, dtype)


def probe(model: PretrainedModel) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return a small batch with padding, and the model's output for it."""
    ids, mask = np.arange(2, 10).reshape(2, 4) % model.config.vocab_size, np.array([[1] * 4, [1, 1, 1, 0]])
    given = {"input_ids": ids, "token_type_ids": ids * 0, "attention_mask": mask}
    feed = {name: given[name] for name in text_inputs(model.config)}
    output: Any = main_output(model(**{name: paddle.to_tensor(values) for name, values in feed.items()}))
    return feed, to_host(output)


def check_output(found: np.ndarray, expected: np.ndarray, dtype: str) -> None:
    """Compare a graph's output with the model's, because none of the converters does."""
    tolerance = 1e-3 if dtype == "float32" else 0.1
    if not (gap := abs(found - expected).max()) <= tolerance * max(abs(expected).max(), 1):
        raise ASPError(f"The graph's output differs from the model's by {gap:.3g}, so it was not kept.")


def write_graph(model: PretrainedModel, folder: Path, dtype: str) -> None:
    """Write the graph with weights in `dtype`. The predictor's precision_mode decides how it computes."""
    model.config.use_cache = False
    model.config.to_json_file(str(folder / "model_config.json"))
    fix_for_graph(model)
    names = text_inputs(model.config)
    graph = _Graph(model) if "token_type_ids" in names else _GraphWithoutSegments(model)
    graph.eval()
    inputs = [InputSpec([None, None], "int64", name) for name in names]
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
