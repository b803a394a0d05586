"""A model keeps its format, its tensors, its tokenizer and its arithmetic on the way through."""

import json
import shlex

import numpy as np
import paddle
import pytest
from paddlenlp import transformers
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from paddlenlp_asp import ASPCallback, ASPError, load_pretrained, prune_model
from paddlenlp_asp.cli import parse
from paddlenlp_asp.scripting import load_config, new_model
from tests.support import assert_same, is_2_4, linears, trainer_for, weights
from tests.workflows.support import WORDS, build, chat_model, save, succeed

MAGNITUDE = "--method=magnitude"
CRF = {"crf.transitions": np.float32([[1, 2], [3, 4]]), "crf.projection.weight": np.ones((8, 16), "float32")}


def read(path):
    return json.loads(path.read_text())


def tensors(folder):
    return load_file(folder / "model.safetensors")


def in_hf_format(capsys, source, more=None, **config):
    succeed(
        capsys,
        "export",
        source,
        "--allow_dense",
        "--format",
        "hf",
        "--output_dir",
        hf := source.with_name("hf"),
    )
    # The original BERT's names.
    saved = {name.replace("LayerNorm.weight", "LayerNorm.gamma"): w for name, w in tensors(hf).items()}
    save_file(saved | (more or {}), hf / "model.safetensors", {"format": "pt"})
    (hf / "config.json").write_text(json.dumps(read(hf / "config.json") | config))
    return hf


def dense_bert(folder, name="BertForSequenceClassification", **config):
    return save(build(name, **config), folder / "dense", pruned=False, tokenizer=True)


def test_prune_and_recover_change_the_pruned_tensors_and_add_the_record(tmp_path, capsys):
    source = in_hf_format(capsys, dense_bert(tmp_path), CRF)
    random = np.random.default_rng(0)
    (text := tmp_path / "it's text.txt").write_text(
        "\n".join(" ".join(random.choice(WORDS[5:], 6)) for _ in range(99))
    )
    words = "--calibration_file", text, "--exclude", "*.0.linear1.*", "--output_dir", tmp_path / "pruned"
    next_step = shlex.split(succeed(capsys, "prune", source, *words).out.splitlines()[-1].partition(": ")[2])[
        1:
    ]
    last_line = succeed(capsys, *next_step, "--max_steps", 2).out.splitlines()[-1]
    assert parse(shlex.split(last_line.partition(": ")[2])[1:]).command == "compare"
    for folder in (tmp_path / "pruned", tmp_path / "pruned-recovered"):
        before, after = tensors(source), tensors(folder)
        changed = [name for name in before if not np.array_equal(before[name], after[name])]
        assert after.keys() == before.keys() and len(changed) == 11
        assert all(is_2_4(after[name].T) for name in changed)
        assert {**read(folder / "config.json"), "asp": None} == {**read(source / "config.json"), "asp": None}
        assert all((folder / file.name).read_bytes() == file.read_bytes() for file in source.glob("token*"))
        assert succeed(capsys, "verify", folder, "--json").json()["checked"] == 11


@pytest.mark.parametrize(
    ("stored", "wanted"), [("bfloat16", None), ("bfloat16", "float16"), ("float32", "bfloat16")]
)
def test_every_tensor_has_the_dtype_that_transformers_expects(stored, wanted, tmp_path, capsys):
    words = "--allow_dense", "--format", "hf", "--dtype", stored
    succeed(capsys, "export", dense_bert(tmp_path), *words, "--output_dir", source := tmp_path / "hf")
    succeed(
        capsys,
        "prune",
        source,
        MAGNITUDE,
        *(["--dtype", wanted] if wanted else []),
        "--output_dir",
        tmp_path / "out",
    )
    before = tensors(source)
    for name, weight in tensors(tmp_path / "out").items():
        assert weight.dtype.name == (wanted or stored)
        values = np.float32(weight)
        np.testing.assert_allclose(values, np.float32(before[name]) * (values != 0), rtol=2**-7, atol=1e-6)


def test_format_paddle_loads_in_paddlenlp_alone(tmp_path, capsys):
    source = in_hf_format(capsys, dense_bert(tmp_path), CRF)
    succeed(capsys, "prune", source, MAGNITUDE, "--format", "paddle", "--output_dir", out := tmp_path / "out")
    prune_model(expected := load_pretrained(source)[0])
    assert_same(
        weights(transformers.BertForSequenceClassification.from_pretrained(str(out))), weights(expected)
    )
    assert CRF.keys() <= tensors(out).keys()
    succeed(capsys, "verify", out)


@pytest.mark.parametrize("unified", [False, True])
def test_unused_tensors_go_through_a_trainer_and_an_export(unified, tmp_path, capsys):
    model = load_pretrained(in_hf_format(capsys, dense_bert(tmp_path), CRF))[0]
    flags = {"max_steps": 1, "save_strategy": "steps", "save_steps": 1, "unified_checkpoint": unified}
    for resume in (None, True):
        trainer = trainer_for(model, out := tmp_path / "out", [ASPCallback(method="magnitude")], **flags)
        trainer.train(resume)
    trainer.save_model()
    for folder in (out, out / "checkpoint-1"):
        succeed(
            capsys, "export", folder, "--format", "hf", "--output_dir", hf := tmp_path / f"of {folder.name}"
        )
        assert_same({name: tensors(hf)[name] for name in CRF}, CRF)
        succeed(capsys, "verify", hf)


def test_a_head_that_the_config_does_not_name_is_kept(tmp_path, capsys):
    source = in_hf_format(
        capsys, dense_bert(tmp_path, num_labels=3), architectures=None, id2label=None, label2id=None
    )
    prune_model(backbone := load_pretrained(source)[0])
    backbone.save_pretrained(str(tmp_path / "saved"))
    head = transformers.AutoModelForSequenceClassification
    found = load_pretrained(tmp_path / "saved", head, num_labels=3)[0].classifier.weight.numpy()
    np.testing.assert_array_equal(found.T, tensors(source)["classifier.weight"])
    # Once the head is in use and trained, the copy that was carried must not come back.
    model = load_pretrained(tmp_path / "saved", head, num_labels=3)[0]
    model.classifier.weight.set_value(found + 1)
    model.save_pretrained(str(tmp_path / "saved"))
    np.testing.assert_array_equal(load_pretrained(tmp_path / "saved")[0].classifier.weight.numpy(), found + 1)
    assert not list((tmp_path / "saved").glob("asp_*"))
    with pytest.raises(ASPError, match=r"classifier\.weight as \[16, 3\]"):
        load_pretrained(source, head)


@pytest.mark.parametrize("is_bert", [False, True])
@pytest.mark.parametrize("has_limits", [False, True])
def test_a_tokenizer_gains_nothing_from_a_run(has_limits, is_bert, tmp_path, capsys):
    source = in_hf_format(
        capsys, dense_bert(tmp_path) if is_bert else chat_model(tmp_path / "dense", pruned=False)
    )
    backend = Tokenizer.from_file(str(source / "tokenizer.json"))
    if has_limits:
        backend.enable_truncation(12)
        backend.enable_padding(length=14, pad_token=backend.id_to_token(0))
    backend.save(str(source / "tokenizer.json"))
    for file in () if is_bert else ("tokenizer_config.json", "special_tokens_map.json"):
        (source / file).write_text(
            json.dumps({key: value for key, value in read(source / file).items() if key != "pad_token"})
        )
    model, tokenizer = load_pretrained(source)
    assert (
        len(tokenizer(["a", "a model " * 9], max_length=5, truncation=True, padding=True)["input_ids"][0])
        == 5
    )
    trainer = trainer_for(model, out := tmp_path / "out", [ASPCallback(method="magnitude")], max_steps=1)
    trainer.tokenizer = tokenizer
    trainer.train()
    trainer.save_model()
    succeed(capsys, "export", out, "--format", "hf", "--output_dir", again := tmp_path / "again")
    for folder in (out, again):
        found = Tokenizer.from_file(str(folder / "tokenizer.json"))
        assert (found.truncation, found.padding) == (backend.truncation, backend.padding)
        settings = read(folder / "tokenizer_config.json") | read(folder / "special_tokens_map.json")
        assert bool(settings.get("pad_token")) == (is_bert or has_limits) and str(tmp_path) not in str(
            settings
        )
    assert tokenizer.pad_token_id is not None


@pytest.mark.parametrize("is_bert", [False, True])
def test_added_tokens_are_saved(is_bert, tmp_path, capsys):
    dense = (
        dense_bert(tmp_path, "BertForMaskedLM", vocab_size=16)
        if is_bert
        else chat_model(tmp_path / "dense", pruned=False)
    )
    model, tokenizer = load_pretrained(in_hf_format(capsys, dense))
    tokenizer.add_tokens(["covid19"])
    tokenizer.add_special_tokens({"pad_token": "<own>", "additional_special_tokens": ["<tool>"]})
    model.resize_token_embeddings(len(tokenizer))
    prune_model(model)
    for part in (model, tokenizer):
        part.save_pretrained(str(out := tmp_path / "out"))
    succeed(capsys, "export", out, "--format", "hf", "--output_dir", again := tmp_path / "again")
    for folder in (out, again):
        loaded, other = load_pretrained(folder)
        np.testing.assert_array_equal(
            logits(loaded, [[5, len(other) - 1]]), logits(model, [[5, len(other) - 1]])
        )
        assert other("a covid19 <tool>")["input_ids"] == tokenizer("a covid19 <tool>")["input_ids"]
        assert other.pad_token_id == tokenizer.pad_token_id


def logits(model, ids):
    model.eval()
    output = model(paddle.to_tensor(ids))
    return (output if isinstance(output, paddle.Tensor) else output[0]).numpy()


HEADS = ["LlamaForCausalLM", "Qwen2ForCausalLM", "MistralForCausalLM", "GPTForCausalLM", "BertForMaskedLM"]
HEADS += [f"{family}ForMaskedLM" for family in ("DistilBert", "Roberta", "Ernie", "MPNet", "Electra")]


@pytest.mark.parametrize("size", [30, 36])
@pytest.mark.parametrize("name", HEADS)
def test_a_resized_model_keeps_its_logits_and_loads(name, size, tmp_path):
    model = load_pretrained(save(build(name, num_key_value_heads=2, pad_token_id=0), tmp_path / "a"))[0]
    before = logits(model, [[5, 6, 7]])
    model.resize_token_embeddings(size)
    found = logits(load_pretrained(save(model, tmp_path / "b", pruned=False))[0], [[5, 6, 7]])
    assert found.shape[-1] == size
    np.testing.assert_allclose(found[..., :30], before[..., :30], atol=1e-5)


def test_a_trainer_mends_what_paddlenlp_resized(tmp_path):
    (model := build("LlamaForCausalLM")).resize_token_embeddings(34)
    trainer = trainer_for(model, tmp_path, [ASPCallback(method="magnitude")], max_steps=2)
    head = weights(model)["lm_head.weight"]
    trainer.train()
    trainer.save_model()
    saved = weights(load_pretrained(tmp_path)[0])
    assert head.shape == (16, 34) and (saved["lm_head.weight"] != head).all()
    assert all(map(is_2_4, linears(saved).values()))


@pytest.mark.parametrize("pad_id", [2, None])
@pytest.mark.parametrize("way", ["load_pretrained", "new_model", "trainer"])
def test_a_decoders_classifier_reads_its_last_real_token(way, pad_id, tmp_path):
    model = build(
        "Qwen2ForSequenceClassification", num_key_value_heads=2, pad_token_id=pad_id, use_cache=False
    )
    folder = save(model, tmp_path, pruned=False)
    if way == "trainer":
        trainer_for(model, tmp_path, [ASPCallback])
    else:
        model = (
            load_pretrained(folder)[0]
            if way == "load_pretrained"
            else new_model(load_config(folder), type(model))
        )
    ids = paddle.to_tensor([[7, 2, 9, 10], [7, 2, 9, 2], [2, 7, 2, 9]])
    mask, labels = paddle.to_tensor([[1, 1, 1, 1], [1, 1, 1, 0], [0, 1, 1, 1]]), paddle.to_tensor([0, 1, 0])
    states = model.qwen2(ids, attention_mask=mask, return_dict=True).last_hidden_state.numpy()
    expected = states[[0, 1, 2], [3, 2, 3]] @ model.score.weight.numpy()
    loss, found = model(ids, attention_mask=mask, labels=labels)[:2]
    np.testing.assert_allclose(found.numpy(), expected, atol=1e-5)
    assert float(loss) == pytest.approx(float(paddle.nn.functional.cross_entropy(found, labels)))
    assert model.config.pad_token_id == pad_id


def test_a_sliding_window_holds_in_a_new_model_and_under_a_trainer(tmp_path, capsys):
    dense = save(build("MistralForCausalLM", num_key_value_heads=2), tmp_path / "dense", pruned=False)
    loaded = load_pretrained(in_hf_format(capsys, dense, sliding_window=2))[0]
    stock = transformers.MistralForCausalLM.from_pretrained(
        str(save(loaded, tmp_path / "saved", pruned=False))
    )
    expected = logits(loaded, ids := [[5, 6, 7, 8, 9]])
    assert abs(logits(stock, ids) - expected).max() > 0.01
    trainer_for(stock, tmp_path, [ASPCallback])
    (new := new_model(loaded.config, type(loaded))).set_state_dict(loaded.state_dict())
    for model in (stock, new):
        np.testing.assert_allclose(logits(model, ids), expected, atol=1e-5)
