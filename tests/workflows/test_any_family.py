"""A folder that PaddleNLP itself reloads works with every command."""

import pytest
from paddlenlp import transformers

from paddlenlp_asp.models.config import longest_input
from tests.support import SIZES, fresh_names
from tests.workflows.support import TEXT, WORDS, succeed

OTHER_SIZES = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_decoder_layers": 1, "num_heads": 2}
OTHER_SIZES |= {
    f"{side}coder_{name}": size
    for side in ("en", "de")
    for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 16)]
}
OTHER_SIZES |= {"pooler_hidden_size": 16, "embedding_size": 16, "num_choices": 2, "bos_token_id": 2}


@pytest.mark.parametrize(
    ("name", "tokenizer"),
    [
        ("DistilBertForSequenceClassification", "DistilBertTokenizer"),
        ("DistilBertForQuestionAnswering", "BertTokenizer"),
        ("DebertaV2ForSequenceClassification", "BertTokenizer"),
        ("T5ForConditionalGeneration", "BertTokenizer"),
        ("BartForConditionalGeneration", "BertTokenizer"),
        ("FNetForSequenceClassification", "BertTokenizer"),
        ("RoFormerv2ForSequenceClassification", "RoFormerv2Tokenizer"),
        ("RobertaForMultipleChoice", "BertTokenizer"),
        ("ElectraDiscriminator", "ElectraTokenizer"),
        ("ErnieForTokenClassification", "ErnieTokenizer"),
    ],
)
def test_prune_verify_compare_and_recover(name, tokenizer, tmp_path, capsys):
    fresh_names(0)
    cls, dense, pruned = getattr(transformers, name), tmp_path / "dense", tmp_path / "pruned"
    sizes = {key: size for key, size in (SIZES | OTHER_SIZES).items() if key in vars(cls.config_class())}
    cls(cls.config_class(**sizes)).save_pretrained(str(dense))
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    getattr(transformers, tokenizer)(str(tmp_path / "vocab.txt")).save_pretrained(str(dense))
    (text := tmp_path / "text.txt").write_text(TEXT[:300] + "\na model.")
    short = ["--max_seq_length", 12]

    succeed(
        capsys, "prune", dense, "--calibration_file", text, "--num_samples", 3, *short, "--output_dir", pruned
    )
    assert succeed(capsys, "verify", pruned, "--json").json()["checked"] >= 4
    result = succeed(capsys, "compare", dense, pruned, "--text_file", text, *short, "--json").json()
    assert result["samples"] >= 5 and result.get("kl", result.get("squared_error")) < 1
    words = ["--teacher", dense, "--train_file", text, *short, "--max_steps", 1]
    succeed(capsys, "recover", pruned, *words, "--output_dir", tmp_path / "recovered")
    succeed(capsys, "verify", tmp_path / "recovered")


def test_the_longest_input_of_each_kind_of_positions():
    assert longest_input(transformers.BertConfig()) == longest_input(transformers.MPNetConfig()) == 512
    assert longest_input(transformers.XLNetConfig()) > 10**6
