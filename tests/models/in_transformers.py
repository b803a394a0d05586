"""The side of test_families.py that needs PyTorch and transformers, which cannot share PaddleNLP's Python.

`make FOLDER` saves a tiny random model of each case, with its outputs. `check FOLDER` loads each export.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

command, root = sys.argv[1], Path(sys.argv[2])
cases = json.loads((root / "cases.json").read_text())
transformers.logging.disable_progress_bar()


def outputs(model, feed):
    result = model.eval()(**{name: torch.tensor(values) for name, values in feed.items()})
    return torch.stack([result.start_logits, result.end_logits]) if "start_logits" in result else result[0]


for key, case in cases.items():
    cls = getattr(transformers, case["class"])
    if command == "make":
        torch.manual_seed(0)
        model = cls(cls.config_class(**case["config"]))
        for weight in model.parameters():
            # Small embeddings make a norm's epsilon count.
            is_embedding = weight.ndim > 1 and isinstance(model.get_input_embeddings(), torch.nn.Embedding)
            is_embedding = is_embedding and weight is model.get_input_embeddings().weight
            weight.data = weight.data + torch.randn_like(weight) * (0.01 if is_embedding else 0.2)
        model.save_pretrained(root / key)
        (root / f"{key}.json").write_text(json.dumps(outputs(model, case["feed"]).tolist()))
    else:
        model, loading = cls.from_pretrained(root / f"{key} hf", output_loading_info=True)
        assert not any(loading.values()), (key, loading)
        (root / f"{key} hf.json").write_text(json.dumps(outputs(model, case["feed"]).tolist()))
