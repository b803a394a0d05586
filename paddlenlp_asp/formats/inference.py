"""An encoder as a graph for Paddle Inference."""

from functools import partial
from pathlib import Path

import paddle
from paddle import inference, nn

from ..runtime.patching import layers_in
from .graph import Graph, check_outputs, run_in_paddle, scratch_in, write_graph


def write_inference(graph: Graph, folder: Path, dtype: str) -> None:
    """Write the graph with its Linear layers stored in `dtype`, and check that it gives the model's outputs.

    The predictor's precision_mode decides how it computes.
    """
    probes = graph.probes()
    if dtype != "float32":
        for layer in layers_in(graph, nn.Linear):
            _store_as(layer, dtype)
    with scratch_in(folder):
        write_graph(graph, folder)
        config = inference.Config(str(folder / "model.json"), str(folder / "model.pdiparams"))
        config.disable_glog_info()
        check_outputs(partial(run_in_paddle, inference.create_predictor(config).run), probes, dtype)


def _store_as(layer: nn.Linear, dtype: str) -> None:
    """Convert a layer's weights to `dtype`, and keep it computing in float32."""

    def forward(x: paddle.Tensor) -> paddle.Tensor:
        bias = None if layer.bias is None else layer.bias.astype("float32")
        return nn.functional.linear(x, layer.weight.astype("float32"), bias)

    layer.to(dtype=dtype)
    layer.forward = forward
