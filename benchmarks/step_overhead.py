"""What keeping the pattern costs MiniLM: against the AdamW update, against a complete step, and in memory."""

import statistics

# isort: off
from harness import report, seconds
import paddle
from paddlenlp.transformers import BertForSequenceClassification

from paddlenlp_asp import decorate, load_pretrained, prune_model

ROUNDS = 40


def main() -> None:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    dense, sparse = (load_pretrained(name, BertForSequenceClassification)[0] for _ in range(2))
    ids, labels = paddle.randint(1000, 20000, [16, 64]), paddle.randint(0, 2, [16])

    def backward(model: paddle.nn.Layer) -> None:
        model.train()
        model(ids, labels=labels)[0].backward()

    def update_costs(names: list[str]) -> tuple[float, float]:
        """The dense update's time, and what the decorated one adds. They alternate, to share any drift."""
        plain, decorated = (
            paddle.optimizer.AdamW(1e-5, parameters=[model.state_dict()[name] for name in names])
            for model in (dense, sparse)
        )
        decorate(decorated)
        pairs = [(seconds(plain.step), seconds(decorated.step)) for _ in range(ROUNDS)][2:]
        return statistics.median(a for a, _ in pairs), statistics.median(b - a for a, b in pairs)

    backward(sparse)
    pruned = prune_model(sparse).pruned
    passes = statistics.median(seconds(lambda: backward(dense)) for _ in range(7))
    update, added = update_costs(list(sparse.state_dict()))
    report("added time, against the AdamW update", 100 * added / update, "%", at_most=15)
    report("added time, against a training step of 16x64", 100 * added / (passes + update), "%", at_most=2)
    update, added = update_costs(pruned)
    report("added time, against the update of the pruned weights alone", 100 * added / update, "%")

    weights = [sparse.state_dict()[name] for name in pruned]
    mask_bytes = sum(weight.asp_mask.stored.size for weight in weights)
    report("mask memory", mask_bytes / sum(weight.size for weight in weights), "bytes a weight", at_most=1)


if __name__ == "__main__":
    main()
