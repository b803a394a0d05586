"""Run by test_export.py in an environment with PyTorch and transformers, which cannot share PaddleNLP's."""

import json
import sys
from pathlib import Path

import torch
import transformers


def matrices(model):
    """As `[outputs, inputs]`."""
    for name, layer in model.named_modules():
        if any(blocks in name for blocks in ("layers.", "layer.", "h.")) and type(layer).__name__ in (
            "Linear",
            "Conv1D",
        ):
            yield layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T


for case in json.loads(Path(sys.argv[1]).read_text()):
    folder = case["folder"]
    cls = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, loading = cls.from_pretrained(folder, output_loading_info=True, dtype="auto")
    assert not any(loading.values()), (folder, loading)
    assert model.dtype == getattr(torch, case.get("dtype", "float32")), folder
    counts = [(weight != 0).reshape(-1, 4).sum(1) for weight in matrices(model)]
    assert len(counts) >= 4 and all((kept <= 2).all() and kept.float().mean() > 1.9 for kept in counts), (
        folder
    )
    found = model.float()(torch.tensor(case["ids"]))[0][..., :64]
    torch.testing.assert_close(
        found,
        torch.tensor(case["logits"]),
        atol=case["tolerance"],
        rtol=0,
        msg=lambda text, folder=folder: f"{folder}: {text}",
    )
    for text, ids in case["tokens"].items():
        assert transformers.AutoTokenizer.from_pretrained(folder)(text)["input_ids"] == ids, (folder, text)
    print(folder, "agrees")
