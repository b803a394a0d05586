import functools
import http.server
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import paddle
import pytest
import sentencepiece
from paddlenlp import transformers
from safetensors.numpy import load_file, save_file

import paddlenlp_asp
from paddlenlp_asp import ASPError, evaluate, load_pretrained
from paddlenlp_asp.models.tokenizer import load_tokenizer
from paddlenlp_asp.storage.pickles import read_pdparams
from tests.models.test_families import OWN_SETTINGS
from tests.support import ROOT, assert_same, bert, llama, weights
from tests.workflows import support
from tests.workflows.support import TEXT, build, chat_model, save

DATA = Path(__file__).parent / "data"
EXPECTED = json.loads((DATA / "expected.json").read_text())


def outputs(model, ids):
    with paddle.no_grad():
        result = model(paddle.to_tensor([ids]))
    return (result[0] if isinstance(result, tuple) else result).numpy()


def copy_of(name, tmp_path, edit_weights=None, **config):
    folder = shutil.copytree(DATA / name, tmp_path / name)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if edit_weights:
        tensors = load_file(folder / "model.safetensors")
        edit_weights(tensors)
        save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.hub
@pytest.mark.parametrize("name", [name for name in EXPECTED if "/" in name])
@pytest.mark.exhaustive(cases=".*bert-base.*|.*gpt2")
def test_hub_models_compute_what_transformers_does(name, tmp_path, log):
    model, tokenizer = load_pretrained(name)
    ids = tokenizer(EXPECTED["text"])["input_ids"]
    assert ids == EXPECTED[name]["ids"]
    np.testing.assert_allclose(outputs(model, ids)[0, -1, 100:108], EXPECTED[name]["outputs"], atol=2e-3)
    assert "newly initialised" not in log.text
    assert "torch" not in sys.modules
    batch = tokenizer(["a", "a b c"], padding=True, return_tensors="pd")
    with paddle.no_grad():
        assert model(**batch) is not None

    model.config.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    stock = transformers.AutoTokenizer.from_pretrained(str(tmp_path))
    assert stock(EXPECTED["text"])["input_ids"] == ids
    assert stock.eos_token_id == tokenizer.eos_token_id and tokenizer.pad_token_id is not None
    # A language model only borrows its padding token.
    assert stock.pad_token_id == (None if model.can_generate() else tokenizer.pad_token_id)


@pytest.mark.parametrize("name", ["qwen2", "llama3", "bert_classifier", "gpt2"])
def test_huggingface_folders(name, tmp_path):
    folder = copy_of(name, tmp_path)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    model, tokenizer = load_pretrained(folder)
    result = outputs(model, EXPECTED[name]["ids"])
    np.testing.assert_allclose(result.ravel()[-8:], EXPECTED[name]["outputs"], atol=1e-4)
    assert tokenizer is None
    assert {path: path.read_bytes() for path in folder.iterdir()} == before

    model.save_pretrained(str(tmp_path / "again"))
    stock = type(model).from_pretrained(str(tmp_path / "again"))
    stock.eval()
    for again in (stock, load_pretrained(tmp_path / "again")[0]):
        np.testing.assert_array_equal(outputs(again, EXPECTED[name]["ids"]), result)


@pytest.mark.parametrize("name", ["qwen2", "llama3"])
def test_fusing_and_splitting_keep_the_function(name, tmp_path):
    fused, _ = load_pretrained(DATA / name, fuse_attention_qkv=True, fuse_attention_ffn=True)
    assert any("qkv_proj" in key for key in fused.state_dict())
    fused.save_pretrained(str(tmp_path))
    split, _ = load_pretrained(tmp_path, fuse_attention_qkv=False, fuse_attention_ffn=False)
    for model in (fused, split, load_pretrained(tmp_path)[0]):
        result = outputs(model, EXPECTED[name]["ids"])
        np.testing.assert_allclose(result.ravel()[-8:], EXPECTED[name]["outputs"], atol=1e-4)


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("shard", ["1GB", "4KB"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_paddlenlp_folders(safe, shard, dtype, tmp_path):
    model = llama()
    model.to(dtype=dtype)
    model.save_pretrained(str(tmp_path), safe_serialization=safe, max_shard_size=shard)
    assert_same(weights(load_pretrained(tmp_path)[0]), weights(model))


def test_another_head_starts_afresh_and_says_so(log):
    saved = weights(load_pretrained(DATA / "bert_classifier")[0])
    model, _ = load_pretrained(
        DATA / "bert_classifier", transformers.AutoModelForSequenceClassification, num_labels=3
    )
    assert model.classifier.weight.shape == [8, 3]
    assert "newly initialised: classifier.weight" in log.text
    backbone, _ = load_pretrained(DATA / "bert_classifier", transformers.AutoModel)
    for name, value in weights(backbone).items():
        np.testing.assert_array_equal(value, saved[f"bert.{name}"])


@pytest.mark.parametrize(
    ("key", "named"),
    [
        ("bert.encoder.layer.0.output.dense.weight", "layers.0.linear2.weight"),
        ("bert.embeddings.LayerNorm.bias", "layer_norm.bias"),
        ("bert.pooler.dense.weight", "pooler.dense.weight"),
        ("classifier.weight", "classifier.weight"),
    ],
)
def test_a_missing_weight_is_an_error(key, named, tmp_path):
    with pytest.raises(ASPError, match=f"lacks .*{named}"):
        load_pretrained(copy_of("bert_classifier", tmp_path, lambda tensors: tensors.pop(key)))


def test_a_weight_with_no_place_is_an_error(tmp_path):
    bias = {"model.layers.0.self_attn.q_proj.bias": np.ones(8, np.float32)}
    with pytest.raises(ASPError, match=r"no place for: layers\.0\.self_attn\.q_proj\.bias"):
        load_pretrained(copy_of("llama3", tmp_path, lambda tensors: tensors.update(bias)))


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"model_type": "mamba"}, {}, "'mamba' cannot be imported"),
        ({"hidden_act": "gelu"}, {}, "cannot compute hidden_act"),
        ({"rope_parameters": {"rope_type": "yarn"}}, {}, "yarn"),
        ({"intermediate_size": 16}, {}, r"gate_proj.weight as \[8, 12\]"),
        ({}, {"num_label": 2}, "no setting 'num_label'"),
        ({}, {"dtype": "int8"}, "dtype"),
        ({}, {"model_class": transformers.BertModel}, "Llama model"),
        ({}, {"model_class": transformers.AutoModelForMaskedLM}, "no LlamaForMaskedLM"),
    ],
)
def test_what_cannot_be_computed_is_rejected(config, options, message, tmp_path):
    with pytest.raises(ASPError, match=message):
        load_pretrained(copy_of("llama3", tmp_path, **config), **options)


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(ASPError, match="No such folder"):
        load_pretrained(tmp_path / "nowhere")
    with pytest.raises(ASPError, match=r"no model\.safetensors"):
        load_pretrained(tmp_path)
    for name, pattern in [("qwen2", "model-00002*"), ("gpt2", "*.bin"), ("llama3", "config.json")]:
        (path,) = copy_of(name, tmp_path).glob(pattern)
        path.write_bytes(path.read_bytes()[:-40])
        with pytest.raises(ASPError, match=path.name):
            load_pretrained(path.parent)
        path.unlink()
        with pytest.raises(ASPError, match=path.name):
            load_pretrained(path.parent)


def test_a_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    bert().save_pretrained(str(tmp_path))
    (tmp_path / "model_state.pdparams").write_bytes(pickle.dumps({"weight": Payload()}))
    with pytest.raises(ASPError, match="not part of a weight"):
        load_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_pickle_may_hold_named_tensors_and_slices_of_a_large_one(tmp_path):
    path = tmp_path / "model_state.pdparams"
    paddle.save({"weight": paddle.to_tensor([1.0, 2.0]), "step": 3}, str(path))
    assert {name: array.tolist() for name, array in read_pdparams(path).items()} == {"weight": [1, 2]}

    # Paddle writes this form only for a tensor of over 1 GiB.
    slices = {"big@@.0": np.float32([1, 2, 3]), "big@@.1": np.float32([4])}
    layout = {"big": {"OriginShape": (2, 2), "slices": list(slices)}}
    path.write_bytes(pickle.dumps(slices | {"UnpackBigParamInfor@@": layout}, 2))
    assert {name: array.tolist() for name, array in read_pdparams(path).items()} == {"big": [[1, 2], [3, 4]]}


@pytest.mark.slow
def test_a_name_that_only_paddlenlps_hub_knows(tmp_path):
    served = tmp_path / "models/community/team/tiny"
    model = bert()
    model.save_pretrained(str(served))
    (served / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nhello\n")
    transformers.BertTokenizer(str(served / "vocab.txt")).save_pretrained(str(served))

    class Hub(http.server.SimpleHTTPRequestHandler):
        def end_headers(self):
            self.send_header("ETag", f'"{Path(self.path).name}"')
            super().end_headers()

    script = """
from paddlenlp_asp import ASPError, load_pretrained
from paddlenlp.utils.log import logger
logger.set_level("WARNING")
model, tokenizer = load_pretrained("team/tiny")
print(model.classifier.weight.numpy().sum(), tokenizer("hello")["input_ids"])
try:
    load_pretrained("team/llama-typo")
except ASPError as error:
    print(error)
"""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Hub, directory=tmp_path)) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        url, home = f"http://127.0.0.1:{hub.server_port}", str(tmp_path / "cache")
        env = os.environ | {"PPNLP_ENDPOINT": url, "HF_ENDPOINT": url, "PPNLP_HOME": home, "HF_HOME": home}
        done = subprocess.run(
            [sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=240
        )
        hub.shutdown()
    assert f"{model.classifier.weight.numpy().sum()!s} [2, 5, 3]" in done.stdout, done.stderr
    assert "'team/llama-typo' is not a folder" in done.stdout
    assert done.stderr.count("(HTTP 404). Taking 'team/tiny' from PaddleNLP's hub instead") == 1


def test_a_pytorch_file_from_before_its_zip_format(tmp_path):
    """The pickle of a zip archive is that of the older format, which has its storages after it."""
    source = shutil.copytree(ROOT / "tests/models/data/gpt2", tmp_path / "old")
    expected = weights(load_pretrained(source)[0])
    with zipfile.ZipFile(source / "pytorch_model.bin") as archive:
        files = {
            Path(member).relative_to(Path(member).parts[0]).as_posix(): archive.read(member)
            for member in archive.namelist()
        }
    keys = [member.removeprefix("data/") for member in files if member.startswith("data/")]
    header = [pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True})]
    storages = [(len(data := files[f"data/{key}"]) // 4).to_bytes(8, "little") + data for key in keys]
    (source / "pytorch_model.bin").write_bytes(
        b"".join([*header, files["data.pkl"], pickle.dumps(keys, 2), *storages])
    )
    assert_same(weights(load_pretrained(source)[0]), expected)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_folder_whose_only_vocabulary_is_tokenizer_model(model_type, tmp_path):
    folder = chat_model(tmp_path / "model")
    wanted, text = load_tokenizer(folder), "A sparse model <tool> runs"
    wanted.add_tokens(["<tool>"])
    (hf := tmp_path / "hf").mkdir()
    shutil.copy(folder / "sentencepiece.bpe.model", hf / "tokenizer.model")
    for name, content in {
        "config.json": {"model_type": model_type},
        "tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True},
        "added_tokens.json": wanted.get_added_vocab(),
    }.items():
        (hf / name).write_text(json.dumps(content))
    load_tokenizer(hf).save_pretrained(str(saved := tmp_path / "saved"))
    shutil.copy(folder / "config.json", saved)
    assert (
        load_tokenizer(hf)(text)["input_ids"]
        == load_tokenizer(saved)(text)["input_ids"]
        == wanted(text)["input_ids"]
    )


def test_gpt_j_is_a_language_model(tmp_path):
    model = build(
        "GPTJForCausalLM", vocab_size=320, n_embd=16, n_head=2, n_layer=1, rotary_dim=4, pad_token_id=0
    )
    folder = support.save(model, tmp_path / "model", pruned=False, tokenizer=True)
    assert evaluate(folder, text_file=tmp_path / "corpus.txt", num_samples=2).windows == 2


def test_a_deberta_with_only_its_sentencepiece_file_calibrates(tmp_path):
    model = build("DebertaV2ForSequenceClassification", vocab_size=64, **OWN_SETTINGS["deberta-v2"])
    source = tmp_path / "hf"
    paddlenlp_asp.export(
        save(model, tmp_path / "paddle", pruned=False), format="hf", allow_dense=True, output_dir=source
    )
    special = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "user_defined_symbols": ["[MASK]"]}
    special |= {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_prefix=str(source / "spm"),
        vocab_size=60,
        hard_vocab_limit=False,
        minloglevel=2,
        **special,
    )
    (source / "tokenizer_config.json").write_text('{"do_lower_case": false, "vocab_type": "spm"}')
    pieces = sentencepiece.SentencePieceProcessor(str(source / "spm.model"))
    assert load_pretrained(source)[1]("A sparse model")["input_ids"] == [
        1,
        *pieces.encode("A sparse model"),
        2,
    ]
    texts = [TEXT[at : at + 5 + at % 7] for at in range(60)]
    paddlenlp_asp.prune(source, calibration_file=texts, output_dir=tmp_path / "pruned")
    paddlenlp_asp.prune(source, method="magnitude", output_dir=tmp_path / "plain")
    paddlenlp_asp.export(
        tmp_path / "pruned",
        format="onnx",
        quantize="int8",
        calibration_file=texts,
        output_dir=tmp_path / "int8",
    )
    calibrated, plain = (
        paddlenlp_asp.compare(source, tmp_path / name, text_file=texts).kl for name in ("int8", "plain")
    )
    assert (
        calibrated < plain
        and paddlenlp_asp.verify(tmp_path / "int8").checked == 12
        and (tmp_path / "int8/spm.model").is_file()
    )
