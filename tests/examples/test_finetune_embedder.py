import csv
import shutil

import pytest
from paddlenlp.transformers import BertConfig, BertModel, BertTokenizer

from paddlenlp_asp import ASPError, verify
from tests.support import SIZES, fresh_names, run_example

WORDS = [f"w{at}" for at in range(24)]


@pytest.fixture
def settings(tmp_path):
    """Each query shares no word with its passage, so only training can find it."""
    fresh_names(0)
    config = BertConfig(**SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    BertModel(config).save_pretrained(str(tmp_path / "model"))
    (tmp_path / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]))
    BertTokenizer(str(tmp_path / "vocab.txt")).save_pretrained(str(tmp_path / "model"))
    with open(tmp_path / "pairs.csv", "w", newline="") as file:
        pairs = [(WORDS[at], " ".join([WORDS[12 + at]] * (1 + at % 3))) for at in range(12)]
        csv.writer(file).writerows([("query", "passage"), *pairs])
    return {
        "model_name_or_path": tmp_path / "model",
        "train_file": tmp_path / "pairs.csv",
        "validation_file": tmp_path / "pairs.csv",
        "output_dir": tmp_path / "out",
        "per_device_train_batch_size": 12,
        "learning_rate": 0.01,
        "max_steps": 20,
        "report_to": "none",
    }


def test_it_learns_to_search_and_reports_both_scores_after_a_resume_too(settings, capsys):
    results = run_example("finetune_embedder", save_steps=30, **settings)
    assert results["asp_dense_ndcg_at_10"] > 0.95 and results["eval_ndcg_at_10"] > 0.95
    assert f"{results['eval_ndcg_at_10']:.4f} sparse." in capsys.readouterr().out
    assert verify(settings["output_dir"]).ok
    shutil.copytree(
        settings["output_dir"] / "checkpoint-30", settings["output_dir"].parent / "again/checkpoint-30"
    )
    resumed = run_example(
        "finetune_embedder", **settings | {"output_dir": settings["output_dir"].parent / "again"}
    )
    for name in ("asp_dense_ndcg_at_10", "eval_ndcg_at_10", "asp_final_loss"):
        assert resumed[name] == results[name]


def test_an_untrained_model_scores_low(settings):
    results = run_example("finetune_embedder", **settings | {"learning_rate": 0, "max_steps": 1})
    assert results["asp_dense_ndcg_at_10"] < 0.7 and results["eval_ndcg_at_10"] < 0.7


@pytest.mark.parametrize("text", ["", "question,passage\na,b\n", "query,passage\na\n"])
def test_a_file_without_pairs_is_refused(settings, text):
    settings["train_file"].write_text(text)
    with pytest.raises(ASPError, match="needs the columns query and passage"):
        run_example("finetune_embedder", **settings)
