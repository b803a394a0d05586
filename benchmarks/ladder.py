"""The models and the labelled data of `label_free.py`: for each task, a dense model and damaged copies."""

import csv
import json
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from harness import run_example

# isort: split
import numpy as np
import paddle
from seqeval.metrics.sequence_labeling import get_entities
from sklearn.feature_extraction.text import TfidfVectorizer

from paddlenlp_asp import create_mask, prune
from paddlenlp_asp.models.offloaded import load_offloaded
from paddlenlp_asp.runtime.layers import blocks_of
from paddlenlp_asp.scoring.comparison import predict
from paddlenlp_asp.tasks.sample_maker import Sample

Rows = list[dict[str, Any]]
LENGTH = 128
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CANDIDATES = 16
QUESTIONS = {"PER": "Who is the person?", "LOC": "What is the place?", "ORG": "What is the organization?"}


@dataclass(frozen=True)
class Ladder:
    """A dense model, the text to prune it on, and two halves of labelled rows."""

    model: str
    calibration: list[Any]
    fit: Rows
    report: Rows
    has_two_outputs: bool = False


def read_csv(path: Path) -> Rows:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_conll(path: Path) -> Rows:
    sentences = path.read_text(encoding="utf-8").strip().split("\n\n")
    columns = (zip(*map(str.split, sentence.split("\n")), strict=True) for sentence in sentences)
    return [{"text": " ".join(words), "tags": " ".join(tags)} for words, tags in columns]


def sentences_in(text: str) -> list[str]:
    found = re.split(r"(?<=[.!?])\s+", text)
    return list(dict.fromkeys(" ".join(one.split()) for one in found if 6 <= len(one.split()) <= 40))


def texts_of(rows: Rows) -> list[str]:
    return [row["text"] for row in rows]


def classifier(data: Path, work: Path) -> Ladder:
    train, test = (read_csv(data / f"sentence_polarity/{part}.csv") for part in ("train", "test"))
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return Ladder(model, texts_of(train[2000:2500]), train[:2000], test)


def seldom_wrong(data: Path, work: Path) -> Ladder:
    """MiniLM, finetuned to tell which of four collections a sentence is from."""
    collections = {
        "film": texts_of(read_csv(data / "sentence_polarity/train.csv")),
        "encyclopedia": texts_of(read_conll(data / "wikigold/train.conll")),
        "aeronautics": sentences_in(" ".join(texts_of(read_csv(data / "cranfield/passages.csv")))),
        "python": sentences_in((data / "python_docs/train.txt").read_text(encoding="utf-8")),
    }
    random, rows = np.random.default_rng(0), []
    for label, texts in collections.items():
        rows += [{"text": texts[at], "label": label} for at in random.permutation(len(texts))[:1400]]
    rows = [rows[at] for at in random.permutation(len(rows))]
    return finetuned(rows[:1300], rows[1300:], work)


def often_wrong(data: Path, work: Path) -> Ladder:
    """MiniLM, finetuned on few reviews."""
    rows = read_csv(data / "sentence_polarity/train.csv")
    return finetuned(rows[:1300], rows[1300:5300], work)


def finetuned(train: Rows, others: Rows, work: Path) -> Ladder:
    work.mkdir(parents=True, exist_ok=True)
    with (work / "train.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["text", "label"])
        writer.writeheader()
        writer.writerows(train)
    settings = {"model_name_or_path": EMBEDDER, "train_file": work / "train.csv", "num_train_epochs": 2}
    run_example("finetune_bert", work / "model", **settings)
    return Ladder(str(work / "model"), texts_of(train[:500]), others[::2], others[1::2])


def tagger(data: Path, work: Path) -> Ladder:
    train, test = (read_conll(data / f"wikigold/{part}.conll") for part in ("train", "test"))
    return Ladder("dslim/bert-base-NER", texts_of(train[:400]), train[400:], test)


def answerer(data: Path, work: Path) -> Ladder:
    """Each question asks for the entities of one type in a sentence of the tagger's data."""
    rows = []
    for sentence in read_conll(data / "wikigold/train.conll") + read_conll(data / "wikigold/test.conll"):
        words, entities = sentence["text"].split(), get_entities(sentence["tags"].split())
        for wanted, question in QUESTIONS.items():
            answers = [" ".join(words[start : end + 1]) for kind, start, end in entities if kind == wanted]
            if answers:
                rows.append(
                    {"question": question, "context": sentence["text"], "answers": json.dumps(answers)}
                )
    calibration = [(row["question"], row["context"]) for row in rows[:250]]
    model = "distilbert/distilbert-base-cased-distilled-squad"
    return Ladder(model, calibration, rows[250::2], rows[251::2], has_two_outputs=True)


def cranfield(data: Path) -> tuple[list[str], list[str], np.ndarray]:
    """Return the queries, the passages, and the gain of each passage for each query."""
    queries, passages = (read_csv(data / f"cranfield/{part}.csv") for part in ("queries", "passages"))
    rows, columns = ({row["id"]: at for at, row in enumerate(part)} for part in (queries, passages))
    gains = np.zeros((len(queries), len(passages)), int)
    for row in read_csv(data / "cranfield/judgements.csv"):
        gains[rows[row["query_id"]], columns[row["passage_id"]]] = int(row["gain"])
    return texts_of(queries), texts_of(passages), gains


def search_rows(queries: list[str], passages: list[str], gains: np.ndarray, listed: np.ndarray) -> Rows:
    """Return a row for each pair that is True in `listed`."""
    return [
        {"query": queries[row], "passage": passages[column], "label": int(gains[row, column])}
        for row, column in np.argwhere(listed)
    ]


def reranker(data: Path, work: Path) -> Ladder:
    """Each query has the passages that a search by words finds first."""
    queries, passages, gains = cranfield(data)
    words = TfidfVectorizer(sublinear_tf=True, stop_words="english").fit(passages)
    matches = (words.transform(queries) @ words.transform(passages).T).toarray()
    ranks = (-matches).argsort(1).argsort(1)
    halves = [search_rows(queries[at::2], passages, gains[at::2], ranks[at::2] < CANDIDATES) for at in (0, 1)]
    # The first words of an abstract are its title, which stands in for a query.
    titles = [" ".join(passage.split()[:12]) for passage in passages]
    calibration = [(titles[at - at % 2], passages[at]) for at in range(100)]
    return Ladder("cross-encoder/ms-marco-MiniLM-L6-v2", calibration, halves[0], halves[1])


def embedder(data: Path, work: Path) -> Ladder:
    """Each query searches all passages, so those that no query of a half needs are dealt out among them."""
    queries, passages, gains = cranfield(data)
    halves = []
    for at in (0, 1):
        listed = gains[at::2] > 0
        others = np.flatnonzero(~listed.any(0))
        listed[others % len(listed), others] = True
        halves.append(search_rows(queries[at::2], passages, gains[at::2], listed))
    return Ladder(EMBEDDER, passages[::14], halves[0], halves[1])


LADDERS = {
    ladder.__name__: ladder
    for ladder in (classifier, seldom_wrong, often_wrong, tagger, reranker, embedder, answerer)
}


def rounded(bits: int) -> Callable[[np.ndarray, int], np.ndarray]:
    def damage(weight: np.ndarray, _: int) -> np.ndarray:
        step = abs(weight).max(0) / (2 ** (bits - 1) - 1)
        return np.round(weight / step) * step

    return damage


def by_magnitude(every: int) -> Callable[[np.ndarray, int], np.ndarray]:
    return lambda weight, at: weight if at % every else weight * create_mask(weight)


DAMAGES = {
    "5 bits": rounded(5),
    "4 bits": rounded(4),
    "magnitude, a fifth": by_magnitude(5),
    "magnitude, all": by_magnitude(1),
}
"""Each takes a weight of the blocks, and its number among them."""
METHODS = ("reconstruct", "wanda")
RUNGS = (*METHODS, *DAMAGES)


class Rung:
    """One model of a ladder, to be called on a batch. `work` keeps its output for each sample."""

    def __init__(self, ladder: Ladder, name: str, work: Path) -> None:
        self._ladder, self._name, self._work = ladder, name, work
        self._file = work / f"{name}.pickle"
        self._outputs = pickle.loads(self._file.read_bytes()) if self._file.is_file() else {}
        self._saved = len(self._outputs)

    def __call__(self, batch: Sample) -> list[paddle.Tensor]:
        lengths = batch["attention_mask"].sum(1)
        keys = [ids[:length].tobytes() for ids, length in zip(batch["input_ids"], lengths, strict=True)]
        if new := [at for at, key in enumerate(keys) if key not in self._outputs]:
            found = predict(self._model, {name: values[new] for name, values in batch.items()})
            outputs = (paddle.stack(found, -1) if self._ladder.has_two_outputs else found[0]).numpy()
            for at, output in zip(new, outputs, strict=True):
                self._outputs[keys[at]] = output[: lengths[at]].copy() if output.ndim == 2 else output
        rows = [self._outputs[key] for key in keys]
        if rows[0].ndim == 2:
            rows = [np.pad(row, ((0, lengths.max() - len(row)), (0, 0))) for row in rows]
        stacked = paddle.to_tensor(np.stack(rows))
        return stacked.unbind(-1) if self._ladder.has_two_outputs else [stacked]

    def save(self) -> None:
        if len(self._outputs) > self._saved:
            self._work.mkdir(parents=True, exist_ok=True)
            self._file.write_bytes(pickle.dumps(self._outputs))

    @cached_property
    def _model(self) -> Any:
        ladder, name = self._ladder, self._name
        if name in METHODS:
            if not (folder := self._work / name).is_dir():
                text = ladder.calibration
                prune(
                    ladder.model, method=name, calibration_file=text, output_dir=folder, max_seq_length=LENGTH
                )
            return load_offloaded(folder)[0]
        model = load_offloaded(ladder.model)[0]
        if name in DAMAGES:
            weights = [
                weight for block in blocks_of(model) for weight in block.parameters() if weight.ndim == 2
            ]
            for at, weight in enumerate(weights):
                weight.set_value(DAMAGES[name](weight.numpy(), at).astype("float32"))
        return model
