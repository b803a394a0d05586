"""A masked language model."""

import numpy as np

from .base import Encode, Task
from .metrics import EncodedExample, Metric, hit_rows, ratio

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
        """Mask the text, in the same way at each call. The ids that the masks hide are the label."""
        samples = encode(texts)
        ids = samples[0]["input_ids"]
        original = ids.copy()
        self.prepare_for_training(ids, np.random.default_rng(original))
        masked = ids != original
        return EncodedExample(texts, samples, original[masked], masked)

    def example_of_sample(
        self, sample: dict[str, np.ndarray], labels: np.ndarray, real: np.ndarray
    ) -> EncodedExample:
        labels = labels[real]
        masked = (labels >= 0) & (labels != sample["input_ids"])
        return EncodedExample((), [sample], labels[masked], masked)

    def metrics(
        self, examples: list[EncodedExample], dense: list[np.ndarray], own: list[np.ndarray]
    ) -> list[Metric]:
        rows = hit_rows([example.label for example in examples], own)
        return [Metric("accuracy", "Accuracy on masked tokens", rows, ratio, count=sum(map(len, own)))]
