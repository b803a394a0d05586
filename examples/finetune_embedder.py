"""Finetune a sparse embedder on pairs. It is an ordinary PaddleNLP script, with one callback added.

python examples/finetune_embedder.py --model_name_or_path sentence-transformers/all-MiniLM-L6-v2 \\
    --train_file train.csv --validation_file dev.csv --output_dir out
"""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# First, because it says what to install if Paddle is missing.
from paddlenlp_asp import scripting

# isort: split
import numpy as np
import paddle
from paddle import nn
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
from sklearn.metrics import ndcg_score

from paddlenlp_asp import ASPCallback, ASPError, load_pretrained

Pair = tuple[str, str]
DENSE = "asp_dense_ndcg_at_10"
SPARSE = "eval_ndcg_at_10"


@dataclass
class TaskArguments:
    model_name_or_path: str
    train_file: str
    validation_file: str
    max_seq_length: int = 128
    temperature: float = 0.05


def read_pairs(path: str) -> set[Pair]:
    """Return each query of a CSV file with a passage that answers it."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        pairs = {(row.get("query") or "", row.get("passage") or "") for row in csv.DictReader(file)}
    if not pairs or not all(map(all, pairs)):
        raise ASPError(f"{path} needs the columns query and passage, with a text in each of their rows.")
    return pairs


def run(task: TaskArguments, args: TrainingArguments, checkpoint: str | None) -> None:
    train = read_pairs(task.train_file)
    validation = read_pairs(task.validation_file)
    model, tokenizer = load_pretrained(task.model_name_or_path)
    if tokenizer is None:
        raise ASPError(f"{task.model_name_or_path} has no tokenizer.")
    # The model's prompts and pooling of sentence-transformers. Without those, it pools by the mean.
    modules = scripting.Modules(model, tokenizer)
    length = min(task.max_seq_length, scripting.longest_input(model.config))

    def encode(texts: Sequence[str], side: int) -> dict[str, np.ndarray]:
        texts = [modules.prompts_of_pair[side] + text for text in texts]
        rows = tokenizer(texts, padding=True, truncation=True, max_length=length, return_attention_mask=True)
        return {name: np.array(rows[name]) for name in ("input_ids", "attention_mask")}

    def collate(pairs: list[Pair]) -> dict[str, object]:
        queries, passages = zip(*pairs, strict=True)
        right = np.array([[(query, one) in train for one in passages] for query in queries], "float32")
        return {"query": encode(queries, 0), "passage": encode(passages, 1), "right": right}

    def embed(encoder: nn.Layer, inputs: dict[str, np.ndarray]) -> paddle.Tensor:
        ids, mask = map(paddle.as_tensor, (inputs["input_ids"], inputs["attention_mask"]))
        states = encoder(ids, attention_mask=mask, return_dict=True).last_hidden_state
        return nn.functional.normalize(modules.vectors(states.astype("float32"), ids, mask.astype("float32")))

    @paddle.no_grad()
    def ndcg() -> float:
        """Let each query of the validation file search the passages of both files."""
        queries = sorted({query for query, _ in validation})
        passages = sorted({passage for _, passage in train | validation})
        model.eval()
        vectors = []
        for side, texts in enumerate([queries, passages]):
            batches = (encode(texts[start : start + 32], side) for start in range(0, len(texts), 32))
            vectors.append(np.concatenate([embed(model, batch).numpy() for batch in batches]))
        model.train()
        right = [[(query, one) in validation for one in passages] for query in queries]
        return ndcg_score(right, vectors[0] @ vectors[1].T, k=10)

    class PairTrainer(Trainer):
        def compute_loss(self, model: nn.Layer, inputs: dict[str, Any]) -> paddle.Tensor:
            """Each query has to pick its passages from those of the batch."""
            scores = embed(model, inputs["query"]) @ embed(model, inputs["passage"]).T
            wanted = inputs["right"] / inputs["right"].sum(1, keepdim=True)
            return nn.functional.cross_entropy(scores / task.temperature, wanted, soft_label=True)

    class ScoreDense(TrainerCallback):
        def on_prune_begin(self, *_: object, **__: object) -> None:
            # Checkpoints keep this line of the log, so a resumed run has it too.
            trainer.log({DENSE: ndcg()})

    # This is all of the sparse part: train dense, prune, and retrain with the dense model as the teacher.
    callbacks = [ASPCallback(recipe="retrain"), ScoreDense()]
    trainer = PairTrainer(model, None, args, collate, sorted(train), tokenizer=tokenizer, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    metrics = next(({DENSE: line[DENSE]} for line in trainer.state.log_history if DENSE in line), {})
    metrics[SPARSE] = ndcg()
    print(f"nDCG@10: {metrics.get(DENSE, np.nan):.4f} dense, {metrics[SPARSE]:.4f} sparse.")
    trainer.save_metrics("eval", metrics | scripting.report_sparsity(trainer))


def main() -> None:
    task, args = scripting.parse_arguments(TaskArguments, TrainingArguments, about=__doc__)
    args.do_train = True
    with scripting.running(args) as checkpoint:
        run(task, args, checkpoint)


if __name__ == "__main__":
    with scripting.short_errors():
        main()
