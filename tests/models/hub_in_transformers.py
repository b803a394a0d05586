"""The side of test_hub.py that needs transformers and sentence-transformers. It prints one JSON value."""

import json
import sys

command, texts, names = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3:]
if command == "tokenize":
    from transformers import AutoTokenizer

    def encoded(tokenizer):
        inputs = [dict(tokenizer(text)) for text in texts] + [dict(tokenizer(*texts[:2]))]
        return [
            *inputs,
            tokenizer.pad_token_id,
            tokenizer.mask_token_id,
            min(tokenizer.model_max_length, 512),
        ]

    print(json.dumps([encoded(AutoTokenizer.from_pretrained(name)) for name in names]))
else:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    vectors = [SentenceTransformer(name).encode(texts).tolist() for name in names[:2]]
    scores = [CrossEncoder(name).predict([texts[:2], texts[1:3]]).tolist() for name in names[2:]]
    print(json.dumps([vectors, scores]))
