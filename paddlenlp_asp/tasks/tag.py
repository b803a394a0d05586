"""A model that tags each word, as for named entities."""

import re

import numpy as np
from seqeval.metrics.sequence_labeling import get_entities

from .base import Encode, Task
from .labels import RowError, items_in
from .metrics import Example, Metric, f1_of_sets

Entities = set[tuple[str, int, str]]
"""Each entity's type, the index of its first word, and its words."""
# Chinese and Japanese are tagged by character.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s!-/:-@\[-`{-~\u2010-\u9fff]+|\S")
# BILOU is IOBES under other letters. A tag without a prefix, such as a part of speech, is a word's own.
_PREFIXES = {"L-": "E-", "U-": "S-"} | {prefix: prefix for prefix in ("B-", "I-", "E-", "S-")}


class Tag(Task):
    """A word's tag is that of its first token, which is all that a tagger is trained on."""

    label_headings = ("nertags", "tags", "ner")

    def example(self, texts: tuple[str, ...], label: str | None, encode: Encode) -> Example:
        words = _WORD.findall(texts[0]) if label is None else texts[0].split()
        texts = (" ".join(words),)
        if label is None:
            return Example(texts, encode(texts))
        tags = list(map(self.classes.id_of, items_in(label, r"[,\s]")))
        if len(tags) != len(words):
            raise RowError(f"has {len(words)} words, but {len(tags)} tags.")
        return Example(texts, encode(texts), self._entities(words, tags))

    def answer(self, example: Example, found: list[np.ndarray]) -> Entities:
        words, ids = example.texts[0].split(), example.samples[0]["input_ids"]
        sizes = [self._tokens_in(" " * bool(at) + word) for at, word in enumerate(words)]
        # With a special token at the start, a tokenizer puts one at the end too.
        special = int(ids[0] in self.tokenizer.all_special_ids and len(ids) != sum(sizes))
        starts = special + np.cumsum([0, *sizes[:-1]])
        return self._entities(words, found[0].ravel()[starts[starts < len(ids) - special]].tolist())

    def metrics(self, examples: list[Example], dense: list[Entities], own: list[Entities]) -> list[Metric]:
        if examples[0].label is None:
            return [f1_of_sets("entity_f1_against_dense", "Entity F1 against the dense model", dense, own)]
        return [f1_of_sets("entity_f1", "Entity F1", [example.label for example in examples], own)]

    def change(self, dense: Entities, own: Entities) -> float:
        return len(dense ^ own)

    def show(self, dense: Entities, own: Entities) -> tuple[str, str]:
        def in_words(entities: Entities) -> str:
            in_order = sorted(entities, key=lambda entity: entity[1])
            return ", ".join(f"{words} ({kind})" for kind, _, words in in_order) or "no other entity"

        return in_words(dense - own), in_words(own - dense)

    def _tokens_in(self, word: str) -> int:
        return len(self.tokenizer.encode(word, add_special_tokens=False, verbose=False)["input_ids"])

    def _entities(self, words: list[str], ids: list[int]) -> Entities:
        tags = [_in_iobes(self.classes.names[index]) for index in ids]
        return {(kind, start, " ".join(words[start : end + 1])) for kind, start, end in get_entities(tags)}


def _in_iobes(tag: str) -> str:
    if tag in ("O", "B", "I"):
        return tag
    return _PREFIXES[tag[:2]] + tag[2:] if tag[:2] in _PREFIXES else f"S-{tag}"
