"""Each class of each family, both ways, against `transformers` itself."""

import json
import os
import subprocess

import numpy as np
import paddle
import pytest
from paddlenlp.transformers import PretrainedConfig
from safetensors.numpy import load_file

from paddlenlp_asp import ASPError, load_pretrained
from paddlenlp_asp.formats.hf import write_hf
from paddlenlp_asp.models.families import FAMILIES
from paddlenlp_asp.models.families.base import inverse
from paddlenlp_asp.models.families.encoder import Encoder
from paddlenlp_asp.models.offloaded import load_offloaded
from paddlenlp_asp.runtime.layers import evaluating_with
from paddlenlp_asp.runtime.offload import fetched
from paddlenlp_asp.runtime.outputs import predictions
from tests.support import ROOT, SIZES, is_2_4
from tests.workflows.support import build, run

IDS = np.random.default_rng(0).integers(3, 32, (4, 7))
MASK = np.int64(np.arange(7) < [[7], [3], [5], [7]])
OWN_SETTINGS = {
    "deberta-v2": {
        "relative_attention": True,
        "position_buckets": 4,
        "pos_att_type": ["p2c", "c2p"],
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "position_biased_input": False,
        "pooler_hidden_size": 16,
    },
    "qwen3": {"num_key_value_heads": 1, "pad_token_id": 0, "head_dim": 12},
    "electra": {"embedding_size": 8},
    "ernie": {"use_task_id": True},
    "llama": {"num_key_value_heads": 1},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 3, "pad_token_id": int(IDS[0, 1])},
    "qwen2": {"num_key_value_heads": 1, "pad_token_id": 0, "hidden_act": "gelu"},
}
VARIANTS = {
    **{
        f"{name}ForMaskedLM untied": {"tie_word_embeddings": False}
        for name in ("Bert", "Ernie", "DistilBert")
    },
    **{f"{name}ForMaskedLM untied": {"tie_word_embeddings": False} for name in ("Roberta", "XLMRoberta")},
    "LlamaForCausalLM square": {"vocab_size": 32, "hidden_size": 32},
    "LlamaForCausalLM own head size": {"head_dim": 12},
    "MistralForCausalLM own head size": {"head_dim": 4},
    "DebertaV2Model with a convolution": {
        "conv_kernel_size": 3,
        "conv_act": "gelu",
        "share_att_key": False,
        "position_biased_input": True,
    },
    "Qwen2ForCausalLM tied": {"tie_word_embeddings": True},
    "MistralForCausalLM without a window": {"sliding_window": None},
    "DistilBertForSequenceClassification relu": {"hidden_act": "relu"},
}
CASES = {hf_class: family for family in FAMILIES.values() for hf_class in family.classes}
CASES |= {key: CASES[key.split()[0]] for key in VARIANTS}


def settings(key):
    """In PaddleNLP's names."""
    family = CASES[key]
    more = (
        {"layer_norm_eps": 1e-3}
        if "layer_norm_eps" in family.settings and key != "ElectraForMaskedLM"
        else {}
    )
    more |= {"num_labels": 3} if "Classification" in key else {}
    return SIZES | more | OWN_SETTINGS.get(family.hf_type, {}) | VARIANTS.get(key, {})


def feed(key):
    pad = 1 if CASES[key].hf_type in ("roberta", "xlm-roberta", "mpnet") else 0
    inputs = {"input_ids": np.where(MASK, IDS, pad), "token_type_ids": IDS % 2, "attention_mask": MASK}
    shape = (2, 2, 7) if "MultipleChoice" in key else IDS.shape
    return {name: inputs[name].reshape(shape) for name in CASES[key].model_inputs}


def outputs(model, key):
    with paddle.no_grad():
        found = predictions(model(**{name: paddle.to_tensor(value) for name, value in feed(key).items()}))
    return np.stack([tensor.numpy() for tensor in found]) if "Answering" in key else found[0].numpy()


def assert_close(found, path):
    """Padding does not count."""
    expected = np.array(json.loads(path.read_text()))
    real = (MASK > 0) if expected.shape[:2] == MASK.shape else ...
    real = np.broadcast_to(MASK > 0, expected.shape) if "Answering" in path.name else real
    np.testing.assert_allclose(found[real], expected[real], atol=1e-4, err_msg=path.name)


def in_transformers(command, root):
    cases = {}
    for key, family in CASES.items():
        config = {inverse(family.settings).get(name, name): value for name, value in settings(key).items()}
        inputs = {name: values.tolist() for name, values in feed(key).items()}
        cases[key] = {"class": key.split()[0], "config": config | {"my_setting": [1, None]}, "feed": inputs}
    (root / "cases.json").write_text(json.dumps(cases))
    script = ROOT / "tests/models/in_transformers.py"
    done = subprocess.run(
        [os.environ["TRANSFORMERS_PYTHON"], script, command, root], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


def command(capsys, *words):
    result = run(capsys, *words)
    assert result.status == 0, (words, result.err)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    in_transformers("make", root := tmp_path_factory.mktemp("made"))
    return root


@pytest.mark.transformers
@pytest.mark.parametrize("key", CASES)
def test_an_import_computes_the_same_and_comes_back_changed_in_its_pruned_weights_alone(
    key, made, tmp_path, capsys, log
):
    assert_close(outputs(load_pretrained(made / key)[0], key), made / f"{key}.json")
    assert "is a" not in log.text
    command(capsys, "prune", made / key, "--method=magnitude", "--output_dir", tmp_path / "pruned")
    command(capsys, "export", tmp_path / "pruned", "--format", "hf", "--output_dir", tmp_path / "hf")
    command(capsys, "verify", tmp_path / "hf")
    command(capsys, "verify", tmp_path / "pruned")
    pruned, exported = (load_file(tmp_path / name / "model.safetensors") for name in ("pruned", "hf"))
    assert pruned.keys() == exported.keys()
    assert all(np.array_equal(pruned[name], exported[name]) for name in pruned if "bias" not in name)

    folders = made / key, tmp_path / "hf"
    before, after = (json.loads((folder / "config.json").read_text()) for folder in folders)
    assert after.pop("asp") and after.pop("torch_dtype") == "float32" and after == before
    before, after = (load_file(folder / "model.safetensors") for folder in folders)
    # An untied head has a second bias, which nothing reads.
    unread = {CASES[key].lm_bias} if "untied" in key else set()
    assert before.keys() == after.keys()
    changed = [name for name in before.keys() - unread if not np.array_equal(before[name], after[name])]
    assert len(changed) >= 8
    for name in changed:
        kept = after[name] != 0
        assert is_2_4(after[name] if "GPT2" in key else after[name].T), name
        np.testing.assert_array_equal(after[name][kept], before[name][kept])


@pytest.mark.transformers
def test_models_that_paddlenlp_made_compute_the_same_in_transformers(tmp_path, capsys):
    models = {}
    for key, family in CASES.items():
        segments = {"type_vocab_size": 2} if "type_vocab_size" in family.settings else {}
        pad = {"pad_token_id": 1} if family.hf_type == "roberta" else {}
        models[key] = model = build(
            family.classes[key.split()[0]], num_choices=2, **segments | pad | settings(key)
        )
        model.save_pretrained(str(tmp_path / key))
        words = ["--format", "hf", "--allow_dense", "--output_dir", tmp_path / f"{key} hf"]
        command(capsys, "export", tmp_path / key, *words)
    in_transformers("check", tmp_path)
    for key, model in models.items():
        assert_close(outputs(model, key), tmp_path / f"{key} hf.json")


def other_values(name, value):
    if isinstance(value, bool):
        return [not value]
    if name.endswith("_act") or name == "hidden_activation":
        return ["relu", "elu"]
    if isinstance(value, float):
        return [value * 2 + 0.01]
    return [int(IDS[0, 1])] if name.endswith("_id") else []


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_setting_that_changes_the_outputs_is_carried_or_rejected(family, tmp_path, capsys):
    key = next(
        name for name in family.classes if name.endswith(("MaskedLM", "CausalLM", "LMHeadModel", "V2Model"))
    )
    base = SIZES | {name: 1 for name in OWN_SETTINGS.get(family.hf_type, {}) if "heads" in name}
    base |= {"embedding_size": 8} if family.hf_type == "electra" else {}
    own = vars(family.config_class()).keys() - vars(PretrainedConfig()).keys() | {
        "tie_word_embeddings",
        "pad_token_id",
    }
    # An encoder never attends to its padding, and this one only picks out the last logits.
    own -= {"use_last_token_for_generation", "pad_token_id" if isinstance(family, Encoder) else ""}
    carried = 0
    for name in sorted(own):
        for value in other_values(name, getattr(family.config_class(), name)):
            try:
                expected = outputs(model := build(family.classes[key], **base | {name: value}), key)
            except Exception:  # PaddleNLP itself cannot compute it here
                continue
            (folder := tmp_path / f"{name} {value}").mkdir()
            try:
                write_hf(model, folder, "float32", None)
            except ASPError as error:
                assert "cannot compute" in str(error)
                continue
            found = outputs(load_pretrained(folder)[0], key)
            np.testing.assert_allclose(found[MASK > 0], expected[MASK > 0], atol=1e-4, err_msg=folder.name)
            carried += 1
    assert carried >= 2


@pytest.mark.parametrize("name", ["BertModel", "RobertaForMaskedLM", "ErnieModel", "AlbertModel"])
def test_an_offloaded_model_has_the_norms_of_a_loaded_one(name, tmp_path):
    model = build(name, initializer_range=1e-3)
    model.save_pretrained(str(tmp_path))
    offloaded, ids = load_offloaded(str(tmp_path))[0], paddle.to_tensor(IDS)
    with evaluating_with(offloaded, fetched):
        np.testing.assert_allclose(predictions(offloaded(ids))[0], predictions(model(ids))[0], atol=1e-6)
