"""Run by test_graphs.py in an environment with optimum, which needs an older transformers than the others."""

import json
import sys

import onnxruntime
import optimum.onnxruntime
import torch
import transformers
from sentence_transformers import SentenceTransformer

texts, cases = json.loads(sys.argv[1])
for head, source, exported in cases:
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    if head == "Embedder":
        wanted = SentenceTransformer(source).encode(texts)
        served = SentenceTransformer(exported, backend="onnx", model_kwargs={"export": False})
        torch.testing.assert_close(served.encode(texts), wanted, atol=1e-4, rtol=0)
        feed = dict(tokenizer([f"two of {text}" for text in texts], padding=True, return_tensors="np"))
        (found,) = onnxruntime.InferenceSession(f"{exported}/model.onnx").run(["sentence_embedding"], feed)
    else:
        feed = tokenizer(texts, padding=True, return_tensors="pt")
        wanted = getattr(transformers, f"AutoModelFor{head}").from_pretrained(source)(**feed)[0]
        found = getattr(optimum.onnxruntime, f"ORTModelFor{head}").from_pretrained(exported)(**feed)[0]
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    print(head, "agrees")
