"""Model Optimizer's SparseGPT, as `prune_speed.py` runs it: `peer_sparsegpt.py MODEL BATCHES OUTPUT`."""

import json
import sys
from pathlib import Path

import torch
import transformers
from modelopt.torch import sparsity


def main() -> None:
    name, batches, output = sys.argv[1:]
    config = transformers.AutoConfig.from_pretrained(name)
    model = getattr(transformers, config.architectures[0]).from_pretrained(name, dtype="float32").eval()

    def run(model: torch.nn.Module) -> None:
        for batch in json.loads(Path(batches).read_text()):
            model(**{name: torch.tensor(values) for name, values in batch.items()})

    model = sparsity.export(sparsity.sparsify(model, "sparsegpt", config={"forward_loop": run}))
    model.save_pretrained(output)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(output)


if __name__ == "__main__":
    main()
