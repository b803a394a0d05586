"""A model that tags each word, as for named entities."""

import re
from operator import itemgetter
from typing import Any

import numpy as np
from seqeval.metrics.sequence_labeling import get_entities

from ..runtime.outputs import IGNORED_LABEL
from .base import Encode, Outputs, Task, Tokens
from .labels import RowError, items_in
from .metrics import EncodedExample, Metric, doubt_of, f1_of_sets, margins_in, recalls

Entities = dict[tuple[str, int, str], float]
"""By each entity's type, the index of its first word and its words: the smallest margin of its tags."""
# Chinese and Japanese are tagged by character.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s!-/:-@\[-`{-~\u2010-\u9fff]+|\S")
# BILOU is IOBES under other letters. A tag without a prefix, such as a part of speech, is a word's own.
_PREFIXES = {"L-": "E-", "U-": "S-"} | {prefix: prefix for prefix in ("B-", "I-", "E-", "S-")}


class Tag(Task):
    """A word's tag is that of its first token, which is all that a tagger is trained on."""

    label_headings = ("nertags", "tags", "ner")
    change_tolerance = 6

    def example(self, texts: tuple[str, ...], label: str | None, encode: Encode) -> EncodedExample:
        words = _WORD.findall(texts[0]) if label is None else texts[0].split()
        texts, entities = (" ".join(words),), None
        if label is not None:
            tags = list(map(self.classes.id_of, items_in(label, r"[,\s]")))
            if len(tags) != len(words):
                raise RowError(f"has {len(words)} words, but {len(tags)} tags.")
            entities = self._entities(words, tags)
        samples = encode(texts)
        return EncodedExample(
            texts, samples, entities, samples and self._starts(words, samples[0]["input_ids"])
        )

    def example_of_sample(
        self, sample: dict[str, np.ndarray], labels: np.ndarray, real: np.ndarray
    ) -> EncodedExample:
        scored = labels[real] != IGNORED_LABEL
        words = list(map(str, sample["input_ids"][scored]))
        return EncodedExample(
            (" ".join(words),), [sample], self._entities(words, labels[real][scored]), scored
        )

    def by_sample(self, outputs: Outputs, tokens: Tokens) -> list[np.ndarray]:
        return tokens.by_text(outputs[0])

    def answer(self, example: EncodedExample, found: list[np.ndarray]) -> Entities:
        logits = found[0][example.scored]
        return self._entities(example.texts[0].split(), logits.argmax(1), margins_in(logits))

    def metrics(
        self, examples: list[EncodedExample], dense: list[Entities], own: list[Entities]
    ) -> list[Metric]:
        wanted = [example.label for example in examples]
        if wanted[0] is None:
            wanted, doubt = dense, doubt_of([margin for one in dense for margin in one.values()])
            main = f1_of_sets("entity_f1_against_dense", "Entities that stay (F1)", wanted, own, doubt=doubt)
            # A hard type changes much and loses little, because about half of its new entities are right.
            return [main, *recalls(wanted, own, itemgetter(0), credit=0.5)]
        return [f1_of_sets("entity_f1", "Entity F1", wanted, own), *recalls(wanted, own, itemgetter(0))]

    def change(self, dense: Entities, own: Entities) -> float:
        return len(dense.keys() ^ own)

    def show(self, dense: Entities, own: Entities) -> tuple[str, str]:
        def in_words(entities: set[tuple[str, int, str]]) -> str:
            in_order = sorted(entities, key=lambda entity: entity[1])
            return ", ".join(f"{words} ({kind})" for kind, _, words in in_order) or "no other entity"

        return in_words(dense.keys() - own), in_words(own.keys() - dense)

    def _tokens_in(self, word: str) -> int:
        return len(self.tokenizer.encode(word, add_special_tokens=False, verbose=False)["input_ids"])

    def _starts(self, words: list[str], ids: np.ndarray) -> np.ndarray:
        """Return the index in `ids` of each word's first token, as far as the words have fitted."""
        sizes = [self._tokens_in(" " * bool(at) + word) for at, word in enumerate(words)]
        # With a special token at the start, a tokenizer puts one at the end too.
        special = int(ids[0] in self.tokenizer.all_special_ids and len(ids) != sum(sizes))
        starts = special + np.cumsum([0, *sizes[:-1]])
        return starts[starts < len(ids) - special]

    def _entities(self, words: list[str], ids: Any, margins: Any = ()) -> Entities:
        tags = [_in_iobes(self.classes.names[index]) for index in ids]
        return {
            (kind, start, " ".join(words[start : end + 1])): min(margins[start : end + 1], default=0)
            for kind, start, end in get_entities(tags)
        }


def _in_iobes(tag: str) -> str:
    if tag in ("O", "B", "I"):
        return tag
    return _PREFIXES[tag[:2]] + tag[2:] if tag[:2] in _PREFIXES else f"S-{tag}"
