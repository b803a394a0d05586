"""Run by test_torch_sparse.py. It packs by PyTorch's own conversion, and unpacks, as a CPU has no kernel."""

import runpy
import sys

import torch
import transformers
from torch.sparse import _semi_structured_conversions as conversions

script = runpy.run_path(sys.argv[1])


def packed_and_unpacked(weight):
    parts = conversions.sparse_semi_structured_from_dense_cutlass(weight.half())
    return conversions.sparse_semi_structured_to_dense_cutlass(*parts).float()


for folder in sys.argv[2:]:
    dense = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    sparse, ids = script["converted"](dense, packed_and_unpacked), torch.arange(12).reshape(2, 6)
    assert (
        0
        < script["error_of"](sparse, dense, ids)
        < 0.01
        < script["error_of"](script["converted"](dense, torch.neg), dense, ids)
    )
    assert script["milliseconds"](sparse, ids) > 0
    print(*script["sparse_weights"](dense))
