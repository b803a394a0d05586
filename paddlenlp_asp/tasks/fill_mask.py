"""A masked language model."""

import numpy as np

from .base import Encode, Task
from .metrics import EncodedExample, Metric, ratio

_MASKED_SHARE = 0.15


class FillMask(Task):
    """Masked language modelling. An answer has the model's token for each masked position."""

    has_small_output = False
    needs_labels = False

    def prepare_for_training(self, ids: np.ndarray, random: np.random.Generator) -> None:
        """Mask some tokens between the first and the last. Otherwise the model would only copy its input."""
        inner = ids[1:-1]
        inner[random.random(len(inner)) < _MASKED_SHARE] = self.tokenizer.mask_token_id

    def example(self, texts: tuple[str, ...], label: str | None, encode: Encode) -> EncodedExample:
        """Mask the text, in the same way at each call. Its original ids are the label."""
        samples = encode(texts)
        ids = samples[0]["input_ids"]
        original = ids.copy()
        self.prepare_for_training(ids, np.random.default_rng(original))
        return EncodedExample(texts, samples, original)

    def example_of_sample(
        self, sample: dict[str, np.ndarray], labels: np.ndarray, real: np.ndarray
    ) -> EncodedExample:
        return EncodedExample((), [sample], np.where(labels[real] < 0, sample["input_ids"], labels[real]))

    def answer(self, example: EncodedExample, found: list[np.ndarray]) -> np.ndarray:
        return found[0].ravel()[_is_masked(example)]

    def metrics(
        self, examples: list[EncodedExample], dense: list[np.ndarray], own: list[np.ndarray]
    ) -> list[Metric]:
        counts = []
        for example, ids in zip(examples, own, strict=True):
            counts.append((np.sum(ids == example.label[_is_masked(example)]), len(ids)))
        rows = np.array(counts)
        return [Metric("accuracy", "Accuracy on masked tokens", rows, ratio, count=int(rows[:, 1].sum()))]


def _is_masked(example: EncodedExample) -> np.ndarray:
    return example.samples[0]["input_ids"] != example.label
