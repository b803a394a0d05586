"""Run a 2:4 model on PyTorch's sparse kernels: convert it, check its outputs, and time it against dense.

    python torch_sparse.py FOLDER

FOLDER comes from `paddlenlp-asp export --format hf`. This script needs only torch and transformers.
"""

import argparse
import copy
import sys
from collections.abc import Callable

import torch
import transformers
from torch.sparse import to_sparse_semi_structured
from torch.utils.benchmark import Timer
from transformers.pytorch_utils import Conv1D

# cuSPARSELt takes half-precision matrices whose sizes are multiples of this.
MULTIPLE = 16
MOST_ERROR = 0.05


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
            found[name] = weight.detach().contiguous()
    return found


def converted(
    model: torch.nn.Module, pack: Callable[[torch.Tensor], torch.Tensor] = to_sparse_semi_structured
) -> torch.nn.Module:
    """Return a copy in which each sparse weight is packed. All other layers stay as they are."""
    model = copy.deepcopy(model)
    for name, weight in sparse_weights(model).items():
        layer = torch.nn.Linear(weight.shape[1], weight.shape[0], device="meta")
        layer.weight = torch.nn.Parameter(pack(weight), requires_grad=False)
        layer.bias = model.get_submodule(name).bias
        model.set_submodule(name, layer)
    return model


@torch.no_grad()
def error_of(sparse: torch.nn.Module, dense: torch.nn.Module, ids: torch.Tensor) -> float:
    """Return the difference between the two models' outputs, relative to the dense one's."""
    found = sparse(ids)[0].float()
    wanted = dense(ids)[0].float()
    return float((found - wanted).norm() / wanted.norm())


@torch.no_grad()
def milliseconds(model: torch.nn.Module, ids: torch.Tensor) -> float:
    """Return the median time for one batch. The timer warms up, and waits for the GPU."""
    timer = Timer("model(ids)", globals={"model": model, "ids": ids})
    return 1000 * timer.blocked_autorange(min_run_time=1).median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--max_seq_length", type=int, default=128)
    options = parser.parse_args()

    config = transformers.AutoConfig.from_pretrained(options.folder)
    model_class = getattr(transformers, config.architectures[0])
    dense = model_class.from_pretrained(options.folder, dtype="auto").eval()
    count = len(sparse_weights(dense))
    if not count:
        sys.exit(f"No weight has the 2:4 pattern and sizes that are multiples of {MULTIPLE}.")
    print(f"{count} weights can use the sparse kernels.")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        sys.exit("The sparse kernels need an NVIDIA GPU of the Ampere generation or later.")

    dtype = torch.bfloat16 if dense.dtype == torch.bfloat16 else torch.float16
    dense = dense.to("cuda", dtype)
    sparse = converted(dense)
    for size in options.batch_sizes:
        ids = torch.randint(config.vocab_size, (size, options.max_seq_length), device="cuda")
        error = error_of(sparse, dense, ids)
        if not error <= MOST_ERROR:
            sys.exit(f"The converted model's outputs differ by {error:.1%}. Do not use it.")
        before = milliseconds(dense, ids)
        after = milliseconds(sparse, ids)
        print(f"Batch of {size}: dense {before:.2f} ms, sparse {after:.2f} ms, gain {before / after:.2f}x")


if __name__ == "__main__":
    main()
