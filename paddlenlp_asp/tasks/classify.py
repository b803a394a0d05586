"""A model that gives a text one class, or any number of labels."""

import numpy as np
from scipy.special import expit, logit, softmax

from .base import Outputs, Task, Tokens
from .labels import items_in, label_key
from .metrics import EncodedExample, Metric, doubt_of, f1_of_sets, margins_in, recalls

_TINY = 1e-300


class Classify(Task):
    """An answer is the probability of each class."""

    has_noisy_output = True

    def read_label(self, label: str) -> int | set[int]:
        return self.classes.id_of(label)

    def example_of_sample(
        self, sample: dict[str, np.ndarray], labels: np.ndarray, real: np.ndarray
    ) -> EncodedExample:
        # With soft labels, the likeliest class is right.
        return EncodedExample((), [sample], int(labels.argmax() if labels.size > 1 else labels.item()))

    def by_sample(self, outputs: Outputs, tokens: Tokens) -> list[np.ndarray]:
        return tokens.by_text(outputs[0])

    def answer(self, example: EncodedExample, found: list[np.ndarray]) -> np.ndarray:
        return softmax(found[0].astype(float).ravel())

    def metrics(
        self, examples: list[EncodedExample], dense: list[np.ndarray], own: list[np.ndarray]
    ) -> list[Metric]:
        chosen, wanted = np.argmax(own, 1), np.array([example.label for example in examples])
        if examples[0].label is None:
            wanted, doubt = np.argmax(dense, 1), doubt_of(margins_in(np.log(np.add(dense, _TINY))))
            metrics = [Metric("agreement", "Classes that stay", wanted == chosen, doubt=doubt)]
        else:
            rows, size = np.stack([wanted, chosen], 1), len(own[0])
            chance = np.bincount(wanted, minlength=size)[chosen].mean() / len(wanted)
            metrics = [
                Metric("accuracy", "Accuracy", wanted == chosen, chance=chance),
                Metric("f1", "Macro F1", rows, _macro_f1),
            ]
        return metrics + recalls(wanted[:, None], chosen[:, None], self.classes.names.__getitem__)

    def change(self, dense: np.ndarray, own: np.ndarray) -> float:
        return float(abs(dense - own).max())

    def show(self, dense: np.ndarray, own: np.ndarray) -> tuple[str, str]:
        return self._in_words(dense), self._in_words(own)

    def _chosen(self, chances: np.ndarray) -> set[int]:
        return {int(chances.argmax())}

    def _in_words(self, chances: np.ndarray) -> str:
        names = self.classes.names
        return ", ".join(f"{names[at]} ({chances[at]:.0%})" for at in sorted(self._chosen(chances))) or "none"


class MultiLabel(Classify):
    def read_label(self, label: str) -> set[int]:
        """Take a list of classes, or a 0 or 1 for each class."""
        items = [label] if label_key(label) in self.classes.ids else items_in(label)
        keys = list(map(label_key, items))
        if len(keys) == len(self.classes.names) and set(keys) <= {0, 1}:
            return {at for at, key in enumerate(keys) if key}
        return set(map(self.classes.id_of, items))

    def example_of_sample(
        self, sample: dict[str, np.ndarray], labels: np.ndarray, real: np.ndarray
    ) -> EncodedExample:
        return EncodedExample((), [sample], self._chosen(labels))

    def answer(self, example: EncodedExample, found: list[np.ndarray]) -> np.ndarray:
        return expit(found[0].astype(float).ravel())

    def metrics(
        self, examples: list[EncodedExample], dense: list[np.ndarray], own: list[np.ndarray]
    ) -> list[Metric]:
        found, wanted = list(map(self._chosen, own)), [example.label for example in examples]
        if wanted[0] is None:
            wanted, margins = list(map(self._chosen, dense)), logit(np.ravel(dense))
            doubt = doubt_of(margins[margins > 0])
            metrics = [f1_of_sets("f1_against_dense", "Labels that stay (F1)", wanted, found, doubt=doubt)]
        else:
            metrics = [
                f1_of_sets("f1", "Micro F1", wanted, found),
                Metric("accuracy", "Texts with all labels right", np.array(wanted) == np.array(found)),
            ]
        return metrics + recalls(wanted, found, self.classes.names.__getitem__)

    def _chosen(self, chances: np.ndarray) -> set[int]:
        return set(np.flatnonzero(chances > 0.5).tolist())


def _macro_f1(rows: np.ndarray) -> float:
    """Each row has a label and a chosen class. scikit-learn's would take a second for each interval."""
    counts = np.bincount(rows.ravel())
    hits = np.bincount(rows[:, 0], rows[:, 0] == rows[:, 1], len(counts))
    return np.mean(2 * hits[counts > 0] / counts[counts > 0])
