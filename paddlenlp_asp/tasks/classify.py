"""A model that gives a text one class, or any number of labels."""

import numpy as np
from scipy.special import expit, softmax
from sklearn.metrics import f1_score

from .base import Outputs, Task, Tokens
from .labels import items_in, label_key
from .metrics import Example, Metric, f1_of_sets


class Classify(Task):
    """An answer is the probability of each class."""

    has_noisy_output = True

    def read_label(self, label: str) -> int | set[int]:
        return self.classes.id_of(label)

    def by_sample(self, outputs: Outputs, tokens: Tokens) -> list[np.ndarray]:
        return tokens.by_text(outputs[0])

    def answer(self, example: Example, found: list[np.ndarray]) -> np.ndarray:
        return softmax(found[0].astype(float).ravel())

    def metrics(
        self, examples: list[Example], dense: list[np.ndarray], own: list[np.ndarray]
    ) -> list[Metric]:
        chosen = np.argmax(own, 1)
        if examples[0].label is None:
            # A choice is right as often as the dense model says. So a near-tie that turns costs little.
            chances = np.array(dense)[np.arange(len(chosen)), chosen]
            return [Metric("expected_accuracy", "Expected accuracy", chances)]
        rows = np.stack([[example.label for example in examples], chosen], 1)
        return [
            Metric("accuracy", "Accuracy", rows[:, 0] == chosen),
            Metric("f1", "Macro F1", rows, lambda rows: f1_score(*rows.T, average="macro")),
        ]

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

    def answer(self, example: Example, found: list[np.ndarray]) -> np.ndarray:
        return expit(found[0].astype(float).ravel())

    def metrics(
        self, examples: list[Example], dense: list[np.ndarray], own: list[np.ndarray]
    ) -> list[Metric]:
        found, labels = list(map(self._chosen, own)), [example.label for example in examples]
        if labels[0] is None:
            wanted = list(map(self._chosen, dense))
            return [f1_of_sets("f1_against_dense", "F1 against the dense model's labels", wanted, found)]
        return [
            f1_of_sets("f1", "Micro F1", labels, found),
            Metric("accuracy", "Texts with all labels right", np.array(labels) == np.array(found)),
        ]

    def _chosen(self, chances: np.ndarray) -> set[int]:
        return set(np.flatnonzero(chances > 0.5).tolist())
