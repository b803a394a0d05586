"""What 2:4 gains on this machine's GPU, by a model's width. It prints the tables of docs/deployment.md.

    python benchmarks/sparse_kernels.py

It needs only torch and transformers, and downloads nothing: the weights are random, with the 2:4 pattern.
The conversion, the timer and the check of the outputs are those of examples/torch_sparse.py.
Dense and sparse hold the same weights, and take turns. Layers run as CUDA graphs, and each model runs with
or without one, whichever is faster for it. The sparse side has cuSPARSELt's fastest algorithm, and the dense
side the one that cuBLAS chooses. Both INT8 products write INT32, which is all that PyTorch's dense one can.
"""

import sys
from functools import partial
from pathlib import Path

import torch
import transformers
from torch.nn.functional import linear

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import torch_sparse

TOKENS = (128, 1024, 4096, 16384)
LENGTH = 128


def bert(width: int, heads: int, blocks: int) -> transformers.PretrainedConfig:
    return transformers.BertConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        num_hidden_layers=blocks,
        dtype=torch.float16,
    )


def llama(width: int, mlp_width: int, blocks: int) -> transformers.PretrainedConfig:
    return transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=mlp_width,
        num_attention_heads=32,
        num_key_value_heads=8,
        num_hidden_layers=blocks,
        dtype=torch.bfloat16,
    )


MODELS = {
    "MiniLM": bert(384, heads=12, blocks=6),
    "BERT-base": bert(768, heads=12, blocks=12),
    "BERT-large": bert(1024, heads=16, blocks=24),
    "Llama 1B, 4 blocks": llama(2048, 8192, blocks=4),
    "Llama 8B, 4 blocks": llama(4096, 14336, blocks=4),
}


class SparseInt8(torch_sparse.SparseLinear):
    out_dtype = torch.int32


def random_tensor(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.int8:
        return torch.randint(-127, 128, shape, device=torch_sparse.DEVICE, dtype=dtype)
    return torch.randn(shape, device=torch_sparse.DEVICE, dtype=dtype)


def prune(weight: torch.Tensor) -> torch.Tensor:
    """Zero two of every four values at random, in place, and return the weight."""
    groups = weight.view(-1, 4)
    dropped = torch.rand(groups.shape, device=weight.device).argsort(1)[:, :2]
    groups.scatter_(1, dropped, 0)
    return weight


def layer_gains(inputs: int, outputs: int, dtype: torch.dtype) -> list[str]:
    """Return the gain of a matrix product without a bias, for each number of tokens."""
    weights = [prune(random_tensor(outputs, inputs, dtype=dtype)) for _ in range(torch_sparse.LAYERS_TIMED)]
    if dtype == torch.int8:
        dense = [partial(torch._int_mm, mat2=weight.T) for weight in weights]
        sparse = [SparseInt8(weight, None) for weight in weights]
    else:
        dense = [partial(linear, weight=weight) for weight in weights]
        sparse = [torch_sparse.SparseLinear(weight, None) for weight in weights]
    gains = [torch_sparse.tune(dense, sparse, random_tensor(count, inputs, dtype=dtype)) for count in TOKENS]
    return [f"{gain:.2f}" for gain in gains]


def random_model(config: transformers.PretrainedConfig) -> torch.nn.Module:
    """Return a model without a head. Its biases are not zero, so that the check would miss them if lost."""
    config.use_cache = False
    with torch.device(torch_sparse.DEVICE):
        model = transformers.AutoModel.from_config(config, dtype=config.dtype).eval()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and not name.startswith("pooler"):
            prune(layer.weight)
            if layer.bias is not None:
                layer.bias.normal_(std=0.1)
    return model


def model_gains(config: transformers.PretrainedConfig) -> list[str]:
    """Return a model's gain for each number of tokens, and then the last one's gain without CUDA graphs."""
    dense = random_model(config)
    cells = []
    eager = "–"
    for count in TOKENS:
        sparse = torch_sparse.converted(dense, count)
        if not torch_sparse.converted_count(sparse):
            cells.append("–")
            continue
        ids = torch.randint(config.vocab_size, (count // LENGTH, LENGTH), device=torch_sparse.DEVICE)
        times = torch_sparse.compare_models(dense, sparse, ids)
        cells.append(f"{times.gain:.2f} ({times.fastest_dense:.1f} ms)")
        if count == TOKENS[-1]:
            eager = f"{times.dense / times.sparse:.2f}"
    return [*cells, eager]


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


@torch.no_grad()
def main() -> None:
    torch_sparse.require_sparse_kernels()
    torch.manual_seed(0)
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, "
        f"cuSPARSELt {torch.backends.cusparselt.version()}, transformers {transformers.__version__}"
    )
    print("Each figure is the dense time over the sparse time. The dense time is in brackets.")
    print("A dash means that no layer gains, so the model stays dense.")
    first, *others = [f"{count:,}" for count in TOKENS]

    print_header("Model", "Width", f"{first} tokens", *others, f"{others[-1]}, no graph")
    for name, config in MODELS.items():
        print_row(name, f"{config.hidden_size:,}", *model_gains(config))

    print_header("Layer: inputs → outputs", f"bfloat16: {first} tokens", *others, f"INT8: {first}", *others)
    for config in MODELS.values():
        width = config.hidden_size
        mlp_width = config.intermediate_size
        for inputs, outputs in ((width, width), (width, mlp_width), (mlp_width, width)):
            half = layer_gains(inputs, outputs, torch.bfloat16)
            print_row(f"{inputs:,} → {outputs:,}", *half, *layer_gains(inputs, outputs, torch.int8))


if __name__ == "__main__":
    main()
