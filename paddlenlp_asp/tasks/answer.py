"""A model that finds the answer to a question in a passage."""

import json
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import paddle
from paddlenlp.metrics.squad import compute_exact, compute_f1

from ..texts import Pairing
from .base import Outputs, Task, Tokens
from .labels import RowError
from .metrics import EncodedExample, Metric, doubt_of, margins_in

_LONGEST_ANSWER = 30


class Span(NamedTuple):
    text: str
    prefers_none: bool
    """Whether the model would rather give no answer, which counts only if some question has none."""
    margin: float
    """By how much it has beaten the next best span."""


class Answer(Task):
    """Answers are compared after a round trip through the tokenizer, which spells them alike."""

    pairing = Pairing.PAIR
    label_headings = ("answers", "answer")
    change_tolerance = 6

    def read_label(self, label: str) -> list[str]:
        """Take one answer, a list of them, or SQuAD's object. A question without an answer has ""."""
        texts = [label]
        if label.startswith(("{", "[{", '["', "['", "[]")):
            texts = _texts_in(label)
        ids = (self.tokenizer.encode(text, add_special_tokens=False)["input_ids"] for text in texts)
        return [self.tokenizer.decode(own) for own in ids] or [""]

    def example_of_sample(
        self, sample: dict[str, np.ndarray], labels: np.ndarray, real: np.ndarray
    ) -> EncodedExample | None:
        if self.tokenizer is None:
            return None
        start, end = labels
        # A question without an answer points at the first token.
        text = self.tokenizer.decode(sample["input_ids"][start : end + 1].tolist()) if start else ""
        return EncodedExample(("question", "passage"), [sample], [text])

    def by_sample(self, outputs: Outputs, tokens: Tokens) -> list[np.ndarray]:
        return tokens.by_text(paddle.stack(outputs, -1))

    def answer(self, example: EncodedExample, found: list[np.ndarray]) -> Span:
        ids, (starts, ends) = example.samples[0]["input_ids"], found[0].T
        special = set(self.tokenizer.all_special_ids) - {self.tokenizer.unk_token_id}
        allowed, at = ~np.isin(ids, list(special)), np.arange(len(ids))
        if len(example.texts) == 2:
            allowed &= at > np.argmax(ids == self.tokenizer.sep_token_id)
        lengths = at - at[:, None]
        fits = (lengths >= 0) & (lengths < _LONGEST_ANSWER) & allowed & allowed[:, None]
        scores = np.where(fits, starts[:, None] + ends, -1e30)
        start, end = np.unravel_index(scores.argmax(), scores.shape)
        text = self.tokenizer.decode(ids[start : end + 1].tolist())
        return Span(text, starts[0] + ends[0] > scores.max(), margins_in(scores.reshape(1, -1))[0])

    def metrics(self, examples: list[EncodedExample], dense: list[Span], own: list[Span]) -> list[Metric]:
        if examples[0].label is None:
            rows = [compute_f1(wanted.text, found.text) for wanted, found in zip(dense, own, strict=True)]
            doubt = doubt_of([span.margin for span in dense])
            return [Metric("f1_against_dense", "Answers that stay (F1)", np.array(rows), doubt=doubt)]
        may_decline = any(example.label == [""] for example in examples)
        pairs = [
            (example.label, "" if may_decline and found.prefers_none else found.text)
            for example, found in zip(examples, own, strict=True)
        ]
        return [
            Metric(name, title, np.array([max(score(one, text) for one in right) for right, text in pairs]))
            for name, title, score in (
                ("f1", "F1", compute_f1),
                ("exact_match", "Exact match", compute_exact),
            )
        ]

    def change(self, dense: Span, own: Span) -> float:
        return 1 - compute_f1(dense.text, own.text)

    def show(self, dense: Span, own: Span) -> tuple[str, str]:
        return dense.text, own.text


def _texts_in(label: str) -> list[str]:
    with suppress(ValueError, KeyError, TypeError):
        answers = json.loads(label)
        answers = np.atleast_1d(answers["text"]) if isinstance(answers, dict) else answers
        return [str(answer["text"] if isinstance(answer, dict) else answer) for answer in answers]
    raise RowError(f'has the answers {label[:80]!r}, which are not JSON such as {{"text": ["An answer"]}}.')
