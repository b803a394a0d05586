"""The side of test_embed.py that needs sentence-transformers. It saves embedders and their vectors."""

import json
import sys
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

root = Path(sys.argv[1])
texts, cases = json.loads((root / "cases.json").read_text())
for at, (modes, include_prompt, residual) in enumerate(cases):
    vectors = {}
    for name in ("dense", "pruned"):
        torch.manual_seed(0)
        pooling = Pooling(16, modes, include_prompt=include_prompt)
        dense = Dense(16 * len(modes), 8, **{"use_residual": True} if residual else {})
        modules = [Transformer(str(root / name), max_seq_length=12), pooling, dense, Normalize()]
        prompts = {"query": "two of ", "document": "every four . "}
        model = SentenceTransformer(modules=modules, prompts=prompts, default_prompt_name="query")
        model.save(str(root / f"{name}{at}"), create_model_card=False)
        vectors[name] = [model.encode(texts).tolist(), model.encode_document(texts).tolist()]
    (root / f"{at}.json").write_text(json.dumps(vectors))
