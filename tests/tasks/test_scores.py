import json

import datasets
import numpy as np
import paddle
import pytest
from paddlenlp.trainer import EvalPrediction
from scipy.stats import spearmanr
from seqeval.metrics import f1_score as entity_f1
from sklearn.metrics import f1_score, ndcg_score

from paddlenlp_asp import ASPError, compare, load_pretrained, scripting
from paddlenlp_asp.scoring.scores import scores_between
from paddlenlp_asp.tasks import task_of
from paddlenlp_asp.tasks.metrics import EncodedExample
from tests.workflows.support import build, save, sentences, write_lines

TEXTS = sentences(40)
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def pair_of(tmp_path, name, **config):
    """The folders of a model and of its pruned copy, and a function that gives both outputs for a text."""
    config |= {"num_hidden_layers": 1, "initializer_range": 0.5, "max_position_embeddings": 32}
    folders = [
        save(build(name, **config), tmp_path / str(pruned), pruned, tokenizer=True)
        for pruned in (False, True)
    ]
    loaded = list(map(load_pretrained, folders))

    def outputs(*texts):
        inputs = {name: paddle.to_tensor([values]) for name, values in loaded[0][1](*texts).items()}
        return [np.array(model(**inputs)[0]) for model, _ in loaded]

    return folders, outputs


def scores_of(task, examples, dense, own):
    return scores_between(*(task.metrics(examples, dense, answers) for answers in (dense, own)))


def both(result, metric):
    return pytest.approx([result.scores[metric]["dense"], result.scores[metric]["pruned"]], abs=1e-5)


def test_a_classifier(tmp_path):
    folders, outputs = pair_of(
        tmp_path, "BertForSequenceClassification", id2label=dict(enumerate(["no", "Yes", "maybe"]))
    )
    logits, labels = np.array(list(map(outputs, TEXTS))).transpose(1, 0, 2), np.arange(40) % 3
    rows = [
        {"text": text, "label": ["no", "YES", "2"][label]} for text, label in zip(TEXTS, labels, strict=True)
    ]
    result = compare(*folders, text_file=TEXTS, eval_file=rows)
    chosen = logits.argmax(-1)
    assert result.metric == "accuracy" and (chosen == labels).mean(1).tolist() == both(result, "accuracy")
    assert [f1_score(labels, own, average="macro") for own in chosen] == both(result, "f1")
    assert [1, np.equal(*chosen).mean()] == both(result, "agreement")
    with pytest.raises(
        ASPError, match="Item 41 of the given text has the label 'sure', and the model has no, Yes"
    ):
        compare(*folders, eval_file=[*rows, {"text": "a", "label": "sure"}])


def test_a_model_that_has_lost_all_its_rare_labels_has_lost_everything():
    task = task_of(
        build("BertForSequenceClassification", num_labels=50, problem_type="multi_label_classification")
    )
    dense = list(0.9 * np.eye(50))
    score = scores_of(task, [EncodedExample(("a",), [])] * 50, dense, [0 * own for own in dense])[0]
    assert (score.dense, score.pruned, score.loss) == (1, 0, 1)
    spellings = [
        '["LABEL_1", "LABEL_7"]',
        "['LABEL_1', 'LABEL_7']",
        "1;7",
        "[1 7]",
    ]
    assert list(map(task.read_label, [*spellings, "", "[]"])) == [{1, 7}] * 4 + [set()] * 2


def test_a_tagger_is_read_at_the_first_token_of_each_word(tmp_path):
    folders, outputs = pair_of(tmp_path, "BertForTokenClassification", id2label=dict(enumerate(TAGS)))
    # "models" is two tokens.
    words = [f"models {text}".split() for text in TEXTS]
    found = np.array(
        [
            [[TAGS[at] for at in np.delete(own.argmax(-1), [0, 2, -1])] for own in outputs(" ".join(row))]
            for row in words
        ],
        object,
    ).T.tolist()
    assert [1, entity_f1(*found)] == both(
        compare(*folders, text_file=list(map(" ".join, words))), "entity_f1_against_dense"
    )
    labels = [[TAGS[(at + len(row)) % 5] for at in range(len(row))] for row in words]
    lines = [
        "\n".join(f"{word} NN {tag}" for word, tag in zip(*row, strict=True))
        for row in zip(words, labels, strict=True)
    ]
    (conll := tmp_path / "test.txt").write_text(
        "\n\n".join(["-DOCSTART- -X- O", *lines]), "utf-8-sig", newline="\r\n"
    )
    records = [{"tokens": row, "ner_tags": tags} for row, tags in zip(words, labels, strict=True)]
    # A data set's own order of the tags is not the model's.
    features = datasets.Features(
        tokens=[datasets.Value("string")], ner_tags=[datasets.ClassLabel(names=TAGS[::-1])]
    )
    for file in (
        conll,
        write_lines(tmp_path / "test.jsonl", records),
        datasets.Dataset.from_list(records, features),
    ):
        assert [entity_f1(labels, own) for own in found] == both(
            compare(*folders, eval_file=file), "entity_f1"
        )
    with pytest.raises(ASPError, match="has 2 words, but 1 tags"):
        compare(*folders, eval_file=[{"tokens": ["a", "model"], "tags": ["O"]}])


SCHEMES = {
    "IOBES": ["O", "B-ORG", "I-ORG", "E-ORG", "S-ORG"],
    "BMES": ["O", "B-ORG", "M-ORG", "E-ORG", "S-ORG"],
    "BILOU": ["O", "B-ORG", "I-ORG", "L-ORG", "U-ORG"],
    "type first": ["O", "ORG-B", "ORG-I", "ORG-E", "ORG-S"],
    "type first, and spelled as a position": ["O", "S-B", "S-I", "S-E", "S-S", "P-B"],
    "no type": ["O", "B", "M", "E", "S"],
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_entity_f1_is_the_same_in_each_scheme_for_a_script_and_for_compare(scheme):
    names = SCHEMES[scheme]
    labels = np.array([[0, 1, 2, 3, 0, 4], [1, 2, 2, 3, 4, 0]])
    # The second text's first entity is cut short.
    chosen = np.array([[0, 1, 2, 3, 0, 4], [1, 2, 2, 0, 4, 0]])
    assert entity_f1(*(np.array(SCHEMES["IOBES"])[ids].tolist() for ids in (labels, chosen))) == 0.75
    logits = np.eye(len(names))[chosen]
    assert scripting.entity_f1(names, EvalPrediction(logits, labels)) == 0.75
    task = task_of(build("BertForTokenClassification", id2label=dict(enumerate(names))))
    sample = {"input_ids": np.arange(6)}
    examples = [task.example_of_sample(sample, row, np.ones(6, bool)) for row in labels]
    answers = [task.answer(example, [row]) for example, row in zip(examples, logits, strict=True)]
    assert scores_of(task, examples, answers, answers)[0].pruned == 0.75


def test_parts_of_speech_mark_single_words():
    logits = np.eye(3)[[[0, 0, 1, 1]]]
    assert scripting.entity_f1(["M", "NN", "S"], EvalPrediction(logits, np.array([[0, 0, 1, 2]]))) == 0.75


@pytest.mark.parametrize("in_parquet", [False, True])
def test_a_data_set_that_names_its_ids_is_matched_by_name(in_parquet, tmp_path):
    names = ["entailment", "neutral", "contradiction"]
    folders, outputs = pair_of(
        tmp_path, "BertForSequenceClassification", id2label=dict(enumerate(map(str.upper, names[::-1])))
    )
    data = datasets.Dataset.from_dict({"text": TEXTS, "label": [2 - outputs(x)[0].argmax() for x in TEXTS]})
    data = data.cast_column("label", datasets.ClassLabel(names=names))
    if in_parquet:
        data.to_parquet(data := tmp_path / "dev.parquet")
    assert compare(*folders, eval_file=data).dense == 1


def test_a_zero_or_one_for_each_class_is_told_from_a_list_of_ids(tmp_path):
    folders, outputs = pair_of(
        tmp_path, "BertForSequenceClassification", problem_type="multi_label_classification"
    )
    flags = np.arange(80).reshape(40, 2) % 3 > 0
    wanted = f1_score(flags, [outputs(text)[0] > 0 for text in TEXTS], average="micro")
    for labels in (flags.astype(int).tolist(), [np.flatnonzero(row).tolist() for row in flags]):
        rows = [{"text": text, "labels": own} for text, own in zip(TEXTS, labels, strict=True)]
        assert compare(*folders, eval_file=rows).dense == pytest.approx(wanted)


def test_an_answer_is_the_best_span_of_the_passage(tmp_path):
    folders, _ = pair_of(tmp_path, "BertForQuestionAnswering")
    model, tokenizer = load_pretrained(folders[0])
    paragraphs = []
    for at, context in enumerate(text.replace("a ", "two ") + " model" for text in TEXTS[:8]):
        inputs = {name: paddle.to_tensor([ids]) for name, ids in tokenizer("keeps of", context).items()}
        (starts, ends), words = (logits.numpy()[0, 4:-1] for logits in model(**inputs)), context.split()
        start, end = max(
            ((a, b) for b in range(len(words)) for a in range(b + 1)),
            key=lambda span: starts[span[0]] + ends[span[1]],
        )
        answers = [
            {"text": "weights" if at < 2 else " ".join(words[start : end + 1]).upper()},
            {"text": "other"},
        ]
        paragraphs.append({"context": context, "qas": [{"question": "keeps of", "answers": answers}]})
    (squad := tmp_path / "dev.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    result = compare(*folders, eval_file=squad, text_file=squad)
    assert result.scores["exact_match"]["dense"] == 0.75 <= result.scores["f1"]["dense"] < 1
    assert 0 < result.scores["f1_against_dense"]["loss"] < 1


def test_a_reranker_is_scored_by_query(tmp_path):
    folders, outputs = pair_of(tmp_path, "BertForSequenceClassification", num_labels=1)
    rows = [
        {"query": TEXTS[at % 5], "passage": text, "relevance": int(at in (0, 6, 7, 13, 24, 29))}
        for at, text in enumerate(TEXTS)
    ]
    found = np.array([outputs(row["query"], row["passage"]) for row in rows]).reshape(8, 5, 2).T
    labels = np.reshape([row["relevance"] for row in rows], (8, 5)).T
    result = compare(*folders, eval_file=rows, text_file=rows)
    assert [ndcg_score(labels, own, k=10) for own in found] == both(result, "ndcg_at_10")
    ranked = np.take_along_axis(labels[None], np.argsort(-found), -1)
    assert (1 / (1 + ranked.argmax(-1))).mean(1).tolist() == both(result, "mrr")
    assert [spearmanr(labels.ravel(), own.ravel())[0] for own in found] == both(result, "spearman")
    best = np.argsort(-found)[..., :4]
    assert [1, np.mean([np.isin(*pair) for pair in zip(*best, strict=True)])] == both(result, "top_overlap")
    # Five queries cannot rule out much, however many passages they have.
    assert result.scores["estimated_score"]["loss_interval"][1] >= 0.2
    # A few rows hold whole queries, and not one row of each.
    assert "top_overlap" in compare(*folders, text_file=rows, num_samples=8).scores


def test_an_embedder_is_scored_by_what_a_search_finds(tmp_path):
    folders, outputs = pair_of(tmp_path, "BertModel")
    vectors = np.array([[states[0].mean(0) for states in outputs(text)] for text in TEXTS]).transpose(1, 0, 2)
    vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True)
    similarities = vectors @ vectors.transpose(0, 2, 1)
    nearest, result = np.argsort(-similarities)[..., 1:11], compare(*folders, text_file=TEXTS)
    assert [1, np.mean([np.isin(*pair) for pair in zip(*nearest, strict=True)])] == both(
        result, "neighbour_overlap"
    )
    result, searched = (
        compare(*folders, eval_file=list(zip(TEXTS[:20], TEXTS[20:], strict=True))),
        similarities[:, :20, 20:],
    )
    assert [ndcg_score(np.eye(20), own, k=10) for own in searched] == both(result, "ndcg_at_10")
    assert (np.argsort(-searched)[..., :10] == np.arange(20)[:, None]).any(-1).mean(1).tolist() == both(
        result, "recall_at_10"
    )


def test_a_masked_language_model_is_scored_on_masked_tokens(tmp_path):
    folders, _ = pair_of(tmp_path, "BertForMaskedLM")
    model = load_pretrained(folders[0])[0]
    model.cls.predictions.decoder_bias.set_value(np.float32(np.arange(32) == 7) * 1e3)
    save(model, folders[0], pruned=False)
    assert compare(*folders, text_file=["model " * at for at in range(5, 25)]).dense == 1
    assert compare(*folders, text_file=["keeps " * at for at in range(5, 25)]).dense == 0


def test_the_interval_holds_the_true_loss_in_about_19_of_20_texts():
    task, random, hits = task_of(build("BertForSequenceClassification")), np.random.default_rng(0), 0
    examples, dense = [EncodedExample(("a",), [], 0)] * 300, [np.array([1.0, 0.0])] * 300
    for _ in range(40):
        score = scores_of(task, examples, dense, list(np.eye(2)[np.int64(random.random(300) < 0.1)]))[0]
        hits += score.loss_interval[0] <= 0.1 <= score.loss_interval[1] < score.loss_interval[0] + 0.1
    assert hits >= 35
    # Thirty texts that show no loss do not rule out one of 10%.
    assert scores_of(task, examples[:30], dense[:30], dense[:30])[0].loss_interval == (0, 0.1)


@pytest.mark.parametrize(("new", "loss"), [(0, 0.3), (30, 0.15)])
def test_without_labels_a_new_entity_makes_up_for_half_a_lost_one(new, loss):
    task = task_of(build("BertForTokenClassification"))
    dense = [{("PER", 0, "a"): 1.0}] * 100
    own = [{("PER", 0, "a b"): 1.0}] * new + [{}] * (30 - new) + dense[30:]
    assert scores_of(task, [EncodedExample(("a b",), [])] * 100, dense, own)[-1].loss == pytest.approx(loss)
