"""Run a 2:4 model on PyTorch's sparse kernels: convert it, check its outputs, and time it against dense.

    python torch_sparse.py FOLDER

FOLDER comes from `paddlenlp-asp export --format hf`. This script needs only torch and transformers.
To serve a model, import `converted` and `Graphed` from it.
"""

import argparse
import copy
import math
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import transformers
from torch.nn.functional import pad
from transformers.pytorch_utils import Conv1D

DEVICE = "cuda"
# cuSPARSELt takes half-precision matrices whose sizes are multiples of this.
MULTIPLE = 16
MOST_ERROR = 0.05
LEAST_GAIN = 1.05
# Layers of one shape are timed in a row, as in a model. One alone would always find its weight in the cache.
LAYERS_TIMED = 8
MOST_ALGORITHMS = 36
ALGORITHM_COUNTS: dict[torch.dtype, int] = {}


class SparseLinear(torch.nn.Module):
    """A Linear layer on cuSPARSELt, which adds the bias and writes a contiguous output in the same kernel.

    It calls the operators behind `to_sparse_semi_structured`. Up to PyTorch 2.12, that function's layers
    return a transposed view, which fused attention refuses.
    """

    out_dtype: torch.dtype | None = None

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, algorithm: int = 0) -> None:
        super().__init__()
        self.register_buffer("weight", torch._cslt_compress(weight.contiguous()))
        self.bias = bias
        self.algorithm = algorithm

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
        count = len(rows)
        if count % MULTIPLE:
            rows = pad(rows, (0, 0, 0, -count % MULTIPLE))
        outputs = torch._cslt_sparse_mm(
            self.weight,
            rows.T,
            bias=self.bias,
            out_dtype=self.out_dtype,
            transpose_result=True,
            alg_id=self.algorithm,
        )
        return outputs[:count].view(*inputs.shape[:-1], -1)


class Graphed:
    """A model recorded as a CUDA graph, for inputs of one shape. Each call overwrites the last output.

    PyTorch plans a sparse kernel again at every call, which often takes longer than the kernel itself.
    A graph replays the kernels alone.
    """

    @torch.no_grad()
    def __init__(self, model: Callable, **inputs: torch.Tensor) -> None:
        # The graph holds only the addresses of the weights, so the model must stay alive.
        self.model = model
        self.inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        # The libraries set themselves up in the first call, which a graph cannot record.
        model(**self.inputs)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.output = model(**self.inputs)

    def __call__(self, **inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Run the model. An input that is not given keeps its last value."""
        for name, tensor in inputs.items():
            if tensor.shape != self.inputs[name].shape:
                raise ValueError(f"The graph needs {name} of the shape {list(self.inputs[name].shape)}.")
            self.inputs[name].copy_(tensor)
        self.graph.replay()
        return self.output


@torch.no_grad()
def milliseconds(*runs: Callable, turns: int = 5, turn_ms: float = 50) -> list[float]:
    """Return the median time of each function. They take turns, because a GPU's clock follows its load."""

    def mean_time(run: Callable, repeats: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - start) / repeats

    # The first call warms up, and the second tells how many calls fill a turn.
    for run in runs:
        run()
    repeats = [1 + int(turn_ms / mean_time(run, 1)) for run in runs]
    times = [list(map(mean_time, runs, repeats)) for _ in range(turns)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def check(found: torch.Tensor, wanted: torch.Tensor) -> None:
    """Raise if a sparse output differs from the dense one by more than rounding explains."""
    error = float((found.float() - wanted.float()).norm() / wanted.float().norm())
    if not error <= MOST_ERROR:
        raise ValueError(f"The sparse outputs differ from the dense ones by {error:.1%}.")


def graph_of_layers(layers: Sequence[Callable], rows: torch.Tensor) -> Graphed:
    """Return a graph that runs each layer on the same rows, and gives the last one's output."""

    def run() -> tuple[torch.Tensor]:
        for layer in layers[:-1]:
            layer(rows)
        return (layers[-1](rows),)

    return Graphed(run)


def tune(dense: Sequence[Callable], sparse: list[SparseLinear], rows: torch.Tensor) -> float:
    """Give the sparse layers cuSPARSELt's fastest algorithm for these rows, and return their gain.

    Its default algorithm is often slower than dense. Its own search, in version 0.8, can end in an illegal
    instruction, after which the process cannot use the GPU.
    """

    def graph_with(algorithm: int) -> Graphed:
        for layer in sparse:
            layer.algorithm = algorithm
        return graph_of_layers(sparse, rows)

    times = []
    for algorithm in range(ALGORITHM_COUNTS.get(rows.dtype, MOST_ALGORITHMS)):
        try:
            graph = graph_with(algorithm)
        except RuntimeError as error:
            if "AlgSetAttribute" not in str(error):
                raise
            # There are no more. The count is kept, because cuSPARSELt prints a line at each refusal.
            ALGORITHM_COUNTS[rows.dtype] = algorithm
            break
        times += milliseconds(graph, turns=1, turn_ms=3)
    fastest = graph_with(times.index(min(times)))
    baseline = graph_of_layers(dense, rows)
    check(fastest()[0], baseline()[0])
    before, after = milliseconds(baseline, fastest)
    return before / after


def sparse_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return, as `[outputs, inputs]`, the weights that have the pattern and a shape that the kernels take.

    PyTorch does not check the pattern. It would silently drop half of a dense weight.
    """
    found = {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            weight = layer.weight
        elif isinstance(layer, Conv1D):
            # GPT-2 stores its weights the other way round.
            weight = layer.weight.T
        else:
            continue
        fits = all(size % MULTIPLE == 0 for size in weight.shape)
        if fits and (weight != 0).reshape(-1, 4).sum(1).max() <= 2:
            found[name] = weight.detach()
    return found


def converted(model: torch.nn.Module, tokens: int = 4096) -> torch.nn.Module:
    """Return a copy that runs sparse each shape of layer that gains by it, at so many tokens a batch.

    The model must be on the GPU, in half precision. The copy shares the weights that stay dense.
    """
    weights = sparse_weights(model)
    names_by_shape = defaultdict(list)
    for name, weight in weights.items():
        names_by_shape[weight.shape].append(name)

    result = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    for shape, names in names_by_shape.items():
        dense = [model.get_submodule(name) for name in names]
        sparse = [SparseLinear(weights[name], model.get_submodule(name).bias) for name in names]
        rows = torch.randn(tokens, shape[1], device=DEVICE, dtype=weights[names[0]].dtype)
        if tune(dense[:LAYERS_TIMED], sparse[:LAYERS_TIMED], rows) >= LEAST_GAIN:
            for name, layer in zip(names, sparse, strict=True):
                layer.algorithm = sparse[0].algorithm
                result.set_submodule(name, layer)
    return result


def converted_count(model: torch.nn.Module) -> int:
    """Return how many of the model's layers run sparse."""
    return sum(isinstance(layer, SparseLinear) for layer in model.modules())


class Times(NamedTuple):
    """Milliseconds for a batch. Those of the graphs are infinite if the model cannot be recorded."""

    dense: float
    sparse: float
    dense_graph: float = math.inf
    sparse_graph: float = math.inf

    @property
    def fastest_dense(self) -> float:
        """A graph can be the slower way, because transformers cannot skip the attention mask in it."""
        return min(self.dense, self.dense_graph)

    @property
    def gain(self) -> float:
        return self.fastest_dense / min(self.sparse, self.sparse_graph)


@torch.no_grad()
def compare_models(dense: torch.nn.Module, sparse: torch.nn.Module, ids: torch.Tensor) -> Times:
    """Check the outputs of both models, as they are and as CUDA graphs, and return their times."""
    models: list[Callable] = [dense, sparse]
    try:
        models += [Graphed(model, input_ids=torch.zeros_like(ids)) for model in (dense, sparse)]
    except RuntimeError as error:
        # A graph cannot capture a model that copies from the host as it runs, as DeBERTa does.
        if "captur" not in str(error):
            raise
    runs = [partial(model, input_ids=ids) for model in models]
    wanted = runs[0]()[0]
    for run in runs[1:]:
        check(run()[0], wanted)
    return Times(*milliseconds(*runs, turn_ms=100))


def print_times(times: Times) -> None:
    print(f"  Without a graph: dense {times.dense:.2f} ms, sparse {times.sparse:.2f} ms")
    if math.isinf(times.sparse_graph):
        print("  This model cannot be recorded as a CUDA graph.")
    else:
        print(f"  As a CUDA graph: dense {times.dense_graph:.2f} ms, sparse {times.sparse_graph:.2f} ms")
    print(f"  Gain, with each model run in its faster way: {times.gain:.2f}x")


def require_sparse_kernels() -> None:
    """Exit unless this machine and this build of PyTorch have the kernels."""
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        sys.exit("The sparse kernels need an NVIDIA GPU of the Ampere generation or later.")
    if not torch.backends.cusparselt.is_available():
        sys.exit("This build of PyTorch has no cuSPARSELt.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--max_seq_length", type=int, default=128)
    options = parser.parse_args()

    config = transformers.AutoConfig.from_pretrained(options.folder)
    config.use_cache = False
    model_class = getattr(transformers, config.architectures[0])
    dense = model_class.from_pretrained(options.folder, config=config, dtype="auto").eval()
    count = len(sparse_weights(dense))
    if not count:
        sys.exit(f"No weight has the 2:4 pattern and sizes that are multiples of {MULTIPLE}.")
    print(f"{count} weights can use the sparse kernels.")
    require_sparse_kernels()

    dtype = torch.bfloat16 if dense.dtype == torch.bfloat16 else torch.float16
    dense = dense.to(DEVICE, dtype)
    for size in options.batch_sizes:
        ids = torch.randint(config.vocab_size, (size, options.max_seq_length), device=DEVICE)
        sparse = converted(dense, ids.numel())
        if converted_count(sparse):
            print(f"Batch of {size}: {converted_count(sparse)} layers are faster sparse.")
            print_times(compare_models(dense, sparse, ids))
        else:
            print(f"Batch of {size}: no layer gains, so run the model dense.")
        # Free the packed weights before the next ones are made.
        del sparse


if __name__ == "__main__":
    main()
