"""The fused norms need CUDA to run. These test the decision whether to use them."""

import sys
from unittest import mock

import paddle
import pytest
from paddlenlp.transformers import GPTConfig, GPTForCausalLM, LlamaForCausalLM

from paddlenlp_asp import ASPCallback, load_pretrained
from paddlenlp_asp.scripting import new_model
from tests.support import SIZES, assert_trained_sparse, llama, trainer_for, weights

SWITCHES = {"use_fused_rms_norm": True, "use_fast_layer_norm": True}


def test_a_trainer_turns_off_what_is_not_installed(tmp_path, log):
    model = llama()
    start = weights(model)
    model.config.update(SWITCHES)
    trainer_for(model, tmp_path, [ASPCallback]).train()
    assert_trained_sparse(weights(model), start)
    assert "Turning use_fused_rms_norm off: it needs PaddleNLP's fused_ln extension" in log.text


def test_a_model_that_chooses_when_it_is_built(log):
    config = GPTConfig(**SIZES)
    config.use_fast_layer_norm = True
    assert type(new_model(config, GPTForCausalLM).gpt.decoder.norm).__name__ != "FastLayerNorm"
    assert "Turning use_fast_layer_norm off" in log.text


@pytest.mark.parametrize(
    ("installed", "kept"), [(None, set()), ("fused_ln", {"use_fused_rms_norm"}), ("fast_ln", set(SWITCHES))]
)
def test_an_installed_extension_is_used(installed, kept, tmp_path, monkeypatch):
    (tmp_path / f"{installed}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    model = llama()
    model.config.update(SWITCHES)
    model.save_pretrained(str(tmp_path / "model"))
    config = load_pretrained(tmp_path / "model", config=model.config)[0].config
    assert {name for name in SWITCHES if getattr(config, name)} == kept


def test_llama_reaches_an_installed_fused_norm(tmp_path, monkeypatch):
    (tmp_path / "fused_ln.py").write_text("def fused_rms_norm(*_): raise KeyError('reached')")
    monkeypatch.syspath_prepend(tmp_path)
    config = llama().config
    config.use_fused_rms_norm = True
    with mock.patch.dict(sys.modules), pytest.raises(KeyError, match="reached"):
        new_model(config, LlamaForCausalLM)(paddle.ones([1, 4], "int64"))
