"""A model that finds the answer to a question in a passage."""

import json
from typing import NamedTuple

import numpy as np
import paddle
from paddlenlp.metrics.squad import compute_exact, compute_f1

from ..texts import Pairing
from .base import Outputs, Task, Tokens
from .encoding import encode
from .labels import RowError
from .metrics import EncodedExample, Metric, doubt_of, margins_in

_LONGEST_ANSWER = 30


class AnswerSpan(NamedTuple):
    """The piece of a passage that a model gives as its answer."""

    text: str
    prefers_none: bool
    """Whether the model would rather give no answer, which counts only if some question has none."""
    margin: float
    """By how much it has beaten the next best span."""


class Answer(Task):
    """Extractive question answering.

    Answers are compared after a round trip through the tokenizer, which spells them alike.
    """

    pairing = Pairing.PAIR
    label_headings = ("answers", "answer")
    change_tolerance = 6

    def read_label(self, label: str) -> list[str]:
        """Take one answer, a list of them, or SQuAD's object. A question without an answer has ""."""
        texts = [label]
        if label.startswith(("{", "[{", '["', "['", "[]")):
            texts = _texts_in(label)
        return [self.tokenizer.decode(encode(self.tokenizer, text)) for text in texts] or [""]

    def example_of_sample(
        self, sample: dict[str, np.ndarray], labels: np.ndarray, real: np.ndarray
    ) -> EncodedExample | None:
        if self.tokenizer is None:
            return None
        start, end = labels
        text = ""
        # A question without an answer points at the first token.
        if start:
            text = self.tokenizer.decode(sample["input_ids"][start : end + 1].tolist())
        return EncodedExample(("question", "passage"), [sample], [text])

    def by_sample(self, outputs: Outputs, tokens: Tokens) -> list[np.ndarray]:
        return tokens.by_text(paddle.stack(outputs, -1))

    def answer(self, example: EncodedExample, found: list[np.ndarray]) -> AnswerSpan:
        """Return the span of the passage whose start and end logits have the highest sum."""
        tokenizer = self.tokenizer
        ids = example.samples[0]["input_ids"]
        positions = np.arange(len(ids))
        in_passage = ~np.isin(ids, tokenizer.all_special_ids) | (ids == tokenizer.unk_token_id)
        if len(example.texts) == 2:
            in_passage &= positions > np.argmax(ids == tokenizer.sep_token_id)
        # These have a row for each start, and a column for each end.
        lengths = positions - positions[:, None]
        is_allowed = (lengths >= 0) & (lengths < _LONGEST_ANSWER) & np.outer(in_passage, in_passage)
        sums = np.add.outer(*found[0].T)
        scores = np.where(is_allowed, sums, -1e30)
        start, end = divmod(scores.argmax(), len(ids))
        text = tokenizer.decode(ids[start : end + 1].tolist())
        return AnswerSpan(text, sums[0, 0] > scores.max(), margins_in(scores.reshape(1, -1))[0])

    def metrics(
        self, examples: list[EncodedExample], dense: list[AnswerSpan], own: list[AnswerSpan]
    ) -> list[Metric]:
        if examples[0].label is None:
            rows = np.array([compute_f1(old.text, new.text) for old, new in zip(dense, own, strict=True)])
            doubt = doubt_of([span.margin for span in dense])
            return [Metric("f1_against_dense", "Answers that stay (F1)", rows, doubt=doubt)]
        may_decline = any(example.label == [""] for example in examples)
        f1 = []
        exact = []
        for example, span in zip(examples, own, strict=True):
            text = "" if may_decline and span.prefers_none else span.text
            f1.append(max(compute_f1(right, text) for right in example.label))
            exact.append(max(compute_exact(right, text) for right in example.label))
        return [Metric("f1", "F1", np.array(f1)), Metric("exact_match", "Exact match", np.array(exact))]

    def change(self, dense: AnswerSpan, own: AnswerSpan) -> float:
        return 1 - compute_f1(dense.text, own.text)

    def _in_words(self, span: AnswerSpan) -> str:
        return span.text


def _texts_in(label: str) -> list[str]:
    """Return the answers in SQuAD's object, or in a JSON list of texts or of such objects."""
    try:
        answers = json.loads(label)
        if isinstance(answers, dict):
            answers = np.atleast_1d(answers["text"])
        texts = []
        for answer in answers:
            if isinstance(answer, dict):
                answer = answer["text"]
            texts.append(str(answer))
        return texts
    except (ValueError, KeyError, TypeError):
        raise RowError(
            f'has the answers {label[:80]!r}, which are not JSON such as {{"text": ["An answer"]}}.'
        ) from None
