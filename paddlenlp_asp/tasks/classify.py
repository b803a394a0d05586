"""A model that gives a text one class, or any number of labels."""

import numpy as np
from scipy.special import expit, logit, softmax

from .base import Outputs, Task, Tokens
from .metrics import EncodedExample, Metric, doubt_of, f1_of_sets, labels_of, macro_f1, margins_in, recalls

_TINY = 1e-300


class Classify(Task):
    """An answer is the probability of each class."""

    def read_label(self, label: str) -> int | set[int]:
        return self.classes.id_of(label)

    def example_of_sample(
        self, sample: dict[str, np.ndarray], labels: np.ndarray, real: np.ndarray
    ) -> EncodedExample:
        # With soft labels, the likeliest class is right.
        label = labels.argmax() if labels.size > 1 else labels.item()
        return EncodedExample((), [sample], int(label))

    def by_sample(self, outputs: Outputs, tokens: Tokens) -> list[np.ndarray]:
        return tokens.by_text(outputs[0])

    def answer(self, example: EncodedExample, found: list[np.ndarray]) -> np.ndarray:
        return softmax(found[0].astype(float).ravel())

    def metrics(
        self, examples: list[EncodedExample], dense: list[np.ndarray], own: list[np.ndarray]
    ) -> list[Metric]:
        chosen = np.argmax(own, 1)
        if examples[0].label is None:
            wanted = np.argmax(dense, 1)
            doubt = doubt_of(margins_in(np.log(np.add(dense, _TINY))))
            metrics = [Metric("agreement", "Classes that stay", wanted == chosen, doubt=doubt)]
        else:
            wanted = labels_of(examples)
            chance = np.bincount(wanted, minlength=len(own[0]))[chosen].mean() / len(wanted)
            metrics = [
                Metric("accuracy", "Accuracy", wanted == chosen, chance=chance),
                Metric("f1", "Macro F1", np.stack([wanted, chosen], 1), macro_f1),
            ]
        return metrics + recalls(wanted[:, None], chosen[:, None], self.classes.names.__getitem__)

    def change(self, dense: np.ndarray, own: np.ndarray) -> float:
        return abs(dense - own).max()

    def _chosen(self, chances: np.ndarray) -> set[int]:
        return {int(chances.argmax())}

    def _in_words(self, chances: np.ndarray) -> str:
        classes = [f"{self.classes.names[at]} ({chances[at]:.0%})" for at in sorted(self._chosen(chances))]
        return ", ".join(classes) or "none"


class MultiLabel(Classify):
    """A text has each label whose own probability is above a half."""

    def read_label(self, label: str) -> set[int]:
        return self.classes.ids_of(label)

    def example_of_sample(
        self, sample: dict[str, np.ndarray], labels: np.ndarray, real: np.ndarray
    ) -> EncodedExample:
        return EncodedExample((), [sample], self._chosen(labels))

    def answer(self, example: EncodedExample, found: list[np.ndarray]) -> np.ndarray:
        return expit(found[0].astype(float).ravel())

    def metrics(
        self, examples: list[EncodedExample], dense: list[np.ndarray], own: list[np.ndarray]
    ) -> list[Metric]:
        found = list(map(self._chosen, own))
        wanted = [example.label for example in examples]
        if wanted[0] is None:
            wanted = list(map(self._chosen, dense))
            margins = logit(np.ravel(dense))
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
