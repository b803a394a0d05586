"""Run by test_torch_sparse.py: the example or the benchmark on a CPU, with stand-ins for what needs a GPU.

    python in_torch.py KERNELS example FOLDER...
    python in_torch.py KERNELS benchmark

The stand-in kernels keep cuSPARSELt's rules, and are `right` or lose the `bias`. Time is counted: a dense
product takes 60 ms, and a sparse one 90 ms, or 40 ms with one algorithm if it has 96 outputs or more.
Outside a graph, a sparse one takes 30 ms more. A graph of GPT-2 fails, as that of DeBERTa does on a GPU.
"""

import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT / "examples"), str(ROOT / "benchmarks")]

import sparse_kernels  # noqa: E402
import torch_sparse  # noqa: E402

kernels, script, *words = sys.argv[1:]
clock = SimpleNamespace(seconds=0.0, in_graph=False)


@torch.library.impl("aten::_cslt_compress", "cpu")
def compress(weight):
    assert weight.is_contiguous()
    groups = weight.view(-1, 4)
    return groups.scatter(1, groups.float().abs().argsort(1)[:, :2], 0).view_as(weight)


@torch.library.impl("aten::_cslt_sparse_mm", "cpu")
def product(weight, columns, bias=None, alpha=None, out_dtype=None, transpose_result=False, alg_id=0):
    if alg_id > 2:
        raise RuntimeError("CUDA error: invalid value when calling `cusparseLtMatmulAlgSetAttribute`")
    assert columns.shape[1] % 16 == 0 and columns.T.is_contiguous()
    clock.seconds += 0.04 if alg_id == 1 and len(weight) >= 96 else 0.09
    if not clock.in_graph:
        clock.seconds += 0.03
    result = weight.float() @ columns.float()
    if bias is not None and kernels != "bias":
        result += bias[:, None]
    if transpose_result:
        result = result.T.contiguous()
    return result.to(out_dtype or columns.dtype)


class DenseClock(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.nn.functional.linear, torch.addmm, torch._int_mm):
            clock.seconds += 0.06
        return function(*args, **kwargs or {})


class Graph:
    """It replays by calling the model again, on the tensors that were recorded."""

    def replay(self):
        clock.in_graph = True
        self.owner.output[0].copy_(self.owner.model(**self.owner.inputs)[0])
        clock.in_graph = False


class Graphed(torch_sparse.Graphed):
    def __init__(self, model, **inputs):
        if type(model).__name__.startswith("GPT2"):
            raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture")
        super().__init__(torch.no_grad()(model), **inputs)
        self.graph.owner = self


torch.cuda.CUDAGraph = Graph
torch.cuda.graph = contextlib.nullcontext
torch.cuda.synchronize = lambda: None
torch.cuda.get_device_name = lambda: "No card"
torch_sparse.DEVICE = "cpu"
torch_sparse.Graphed = Graphed
torch_sparse.require_sparse_kernels = lambda: None
torch_sparse.time = SimpleNamespace(perf_counter=lambda: clock.seconds)

with DenseClock():
    if script == "example":
        for folder in words:
            # Seven tokens need padding.
            sys.argv[1:] = [folder, "--batch_sizes", "1", "--max_seq_length", "7"]
            torch_sparse.main()
    else:
        sparse_kernels.TOKENS = (16, 32)
        sparse_kernels.LENGTH = 16
        sparse_kernels.MODELS = {
            "Narrow": sparse_kernels.bert(16, heads=2, blocks=1),
            "BERT": sparse_kernels.bert(32, heads=2, blocks=1),
            "Llama": sparse_kernels.llama(128, 160, blocks=1),
        }
        sparse_kernels.main()
