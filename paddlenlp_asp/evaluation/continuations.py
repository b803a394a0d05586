"""What two language models write after the same prompts."""

from typing import Any

import numpy as np
from paddlenlp.transformers import PretrainedModel

from ..masks.arrays import to_host
from .comparison import Batch, predict

_PROMPTS = 3
_PROMPT_TOKENS = 12
_NEW_TOKENS = 16


def continuations(
    dense: PretrainedModel, pruned: PretrainedModel, tokenizer: Any, batches: list[Batch]
) -> list[dict[str, str]]:
    """Continue the starts of the first few samples greedily, by each model."""
    rows = [
        np.compress(mask, ids)
        for batch in batches[:_PROMPTS]
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ][:_PROMPTS]
    room = getattr(dense.config, "max_position_embeddings", None) or _PROMPT_TOKENS + _NEW_TOKENS
    length = min(_PROMPT_TOKENS, room // 2, *map(len, rows))
    prompts = np.stack([row[:length] for row in rows])
    models = {"dense": dense, "pruned": pruned}
    written = {
        name: _greedy(model, prompts, min(_NEW_TOKENS, room - length)) for name, model in models.items()
    }
    return [
        {name: tokenizer.decode(ids[at].tolist()) for name, ids in {"prompt": prompts, **written}.items()}
        for at in range(len(prompts))
    ]


def _greedy(model: PretrainedModel, prompts: np.ndarray, count: int) -> np.ndarray:
    ids = prompts
    for _ in range(count):
        logits = predict(model, {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0]
        ids = np.column_stack([ids, to_host(logits[:, -1].argmax(-1))])
    return ids[:, prompts.shape[1] :]
