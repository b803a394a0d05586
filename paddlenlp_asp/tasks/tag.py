"""A model that tags each word, as for named entities."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import itemgetter

import numpy as np

from ..runtime.outputs import IGNORED_LABEL
from .base import Encode, Outputs, Task, Tokens
from .encoding import shortened
from .labels import TAG_HEADINGS, tags_in
from .metrics import EncodedExample, Metric, doubt_of, f1_of_sets, margins_in, recalls

Entity = tuple[str, int, str]
"""An entity's type, the index of its first word, and its words."""
Entities = dict[Entity, float]
"""For each entity of a text, the smallest margin of its tags."""
# Chinese and Japanese are tagged by character.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s!-/:-@\[-`{-~\u2010-\u9fff]+|\S")
# A tag gives a word's position in its entity before or after the type. To split words, it needs no type.
_TAG_FORMS = (
    re.compile(r"(?P<position>[BIESLUMW])[-_](?P<type>.+)"),
    re.compile(r"(?P<type>.+)-(?P<position>[BIESLUMW])"),
    re.compile(r"(?P<position>[BIESM])(?P<type>)"),
)
# BILOU, BMES and BMEWO are IOBES under other letters.
_TO_IOBES = str.maketrans("LUMW", "ESIS")


class Tag(Task):
    """A word's tag is that of its first token, which is all that a tagger is trained on."""

    label_headings = TAG_HEADINGS
    change_tolerance = 6

    def example(self, texts: tuple[str, ...], label: str | None, encode: Encode) -> EncodedExample:
        if label is None:
            words = _WORD.findall(texts[0])
            entities = None
        else:
            words = texts[0].split()
            entities = self._entities(words, map(self.classes.id_of, tags_in(label, texts[0])))
        texts = (" ".join(words),)
        samples = encode(texts)
        if not samples:
            return EncodedExample(texts, samples)
        return EncodedExample(texts, samples, entities, self._starts(words, samples[0]["input_ids"]))

    def example_of_sample(
        self, sample: dict[str, np.ndarray], labels: np.ndarray, real: np.ndarray
    ) -> EncodedExample:
        scored = labels[real] != IGNORED_LABEL
        # The ids stand in for the words.
        words = list(map(str, sample["input_ids"][scored]))
        entities = self._entities(words, labels[real][scored])
        return EncodedExample((" ".join(words),), [sample], entities, scored)

    def by_sample(self, outputs: Outputs, tokens: Tokens) -> list[np.ndarray]:
        return tokens.by_text(outputs[0])

    def answer(self, example: EncodedExample, found: list[np.ndarray]) -> Entities:
        logits = found[0][example.scored]
        return self._entities(example.texts[0].split(), logits.argmax(1), margins_in(logits))

    def metrics(
        self, examples: list[EncodedExample], dense: list[Entities], own: list[Entities]
    ) -> list[Metric]:
        if examples[0].label is None:
            doubt = doubt_of([margin for entities in dense for margin in entities.values()])
            main = f1_of_sets("entity_f1_against_dense", "Entities that stay (F1)", dense, own, doubt)
            # A hard type changes much and loses little, because about half of its new entities are right.
            return [main, *recalls(dense, own, itemgetter(0), credit=0.5)]
        wanted = [example.label for example in examples]
        return [f1_of_sets("entity_f1", "Entity F1", wanted, own), *recalls(wanted, own, itemgetter(0))]

    def change(self, dense: Entities, own: Entities) -> float:
        return len(dense.keys() ^ own)

    def show(self, dense: Entities, own: Entities) -> tuple[str, str]:
        return _in_words(dense.keys() - own), _in_words(own.keys() - dense)

    def _starts(self, words: list[str], ids: np.ndarray) -> np.ndarray:
        """Return the index in `ids` of each word's first token, as far as the words have fitted."""
        starts: list[int] = []
        length = 0
        for word in words:
            if length > len(ids):
                break
            text = shortened(f" {word}" if starts else word, len(ids))
            starts.append(length)
            length += len(self.tokenizer.encode(text, add_special_tokens=False, verbose=False)["input_ids"])
        # With a special token at the start, a tokenizer puts one at the end too.
        special = int(ids[0] in self.tokenizer.all_special_ids and len(ids) != length)
        indices = special + np.array(starts, int)
        return indices[indices < len(ids) - special]

    @cached_property
    def _tags(self) -> list[str]:
        return in_iobes(self.classes.names)

    def _entities(
        self, words: list[str], ids: Iterable[int], margins: Sequence[float] | np.ndarray = ()
    ) -> Entities:
        return {
            (kind, start, " ".join(words[start : end + 1])): min(margins[start : end + 1], default=0)
            for kind, start, end in entity_spans(self._tags, ids)
        }


def in_iobes(names: list[str]) -> list[str]:
    """Spell a model's tags as seqeval reads them. Any other tag, such as a part of speech, marks one word."""
    # One tag may fit two forms, as `S-B` does, so most of them decide.
    form = max(_TAG_FORMS, key=lambda form: len(list(filter(form.fullmatch, names))))
    if form is _TAG_FORMS[-1] and not set(names) <= set("BIESMO"):
        form = _TAG_FORMS[0]
    tags = []
    for name in names:
        match = form.fullmatch(name)
        if match:
            name = f"{match['position'].translate(_TO_IOBES)}-{match['type']}"
        elif name != "O":
            name = f"S-{name}"
        tags.append(name)
    return tags


def entity_spans(tags: list[str], ids: Iterable[int]) -> list[tuple[str, int, int]]:
    """Return each entity's type, first word and last word. `tags` has each id's tag, from `in_iobes`."""
    from seqeval.metrics.sequence_labeling import get_entities

    return get_entities([tags[index] for index in ids])


def _in_words(entities: set[Entity]) -> str:
    in_order = sorted(entities, key=itemgetter(1))
    return ", ".join(f"{words} ({kind})" for kind, _, words in in_order) or "no other entity"
