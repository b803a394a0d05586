"""The side of test_modules.py that needs sentence-transformers. It saves rerankers and their scores."""

import json
import sys
from pathlib import Path

import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

root, backbones = map(Path, sys.argv[1:])
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }} {% endfor %}At last:"


def pooled(name):
    torch.manual_seed(0)
    head = Dense(16, 1, activation_function=torch.nn.Identity(), module_output_name="scores")
    return [Transformer(str(backbones / name), max_seq_length=14), Pooling(16, "mean"), head]


def decoder(name, false_token_id=6):
    (root / f"{name}-llama/chat_template.jinja").write_text(TEMPLATE)
    model = Transformer(str(root / f"{name}-llama"), transformer_task="text-generation", max_seq_length=60)
    return [model, LogitScore(5, false_token_id)]


scores = {}
for kind, modules in {
    "pooled": pooled,
    "decoder": decoder,
    "one-token": lambda name: decoder(name, None),
}.items():
    for name in ("dense", "pruned"):
        prompts = {"prompts": {"query": "two of "}, "default_prompt_name": "query"}
        model = CrossEncoder(modules=modules(name), activation_fn=torch.nn.Identity(), **prompts)
        model.save(str(root / f"{kind}-{name}"), create_model_card=False)
        scores.setdefault(kind, []).append(
            model.predict(json.loads((root / "pairs.json").read_text())).tolist()
        )
(root / "scores.json").write_text(json.dumps(scores))
