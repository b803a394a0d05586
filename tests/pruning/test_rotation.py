"""`reconstruct` rotates the values of each attention head, where that leaves the model the same."""

import numpy as np
import pytest
from paddle import nn
from paddlenlp.peft import LoRAConfig, LoRAModel, PrefixConfig, PrefixModelForCausalLM

from paddlenlp_asp import ASPCallback, ASPError, compare, export, load_pretrained, prune, recover
from paddlenlp_asp.pruning.methods import reconstruct
from tests.pruning.test_calibration import IDS, MODELS, predict, pruned
from tests.support import trainer_for, weights
from tests.workflows.support import build, save
from tests.workflows.test_functions import SENTENCES

FAMILIES = MODELS | {"mpnet": lambda: build("MPNetModel")}


def with_biases(model):
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            bias.set_value(np.float32(np.random.default_rng(0).normal(0, 0.5, bias.shape)))
    return model


def only_rotated(model, monkeypatch, **settings):
    """The model with the weights that the solver is given."""
    monkeypatch.setattr(reconstruct.fitting, "admm", lambda weight, *_: weight)
    monkeypatch.setattr(reconstruct, "fit_block", lambda *_: None)
    monkeypatch.setattr("paddlenlp_asp.pruning.sparse_model.SparseModel.apply_masks", lambda *_: None)
    before, after = weights(model), pruned(model, "reconstruct", IDS, **settings)
    return {name for name in after if (after[name] != before[name]).any()}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_rotated_model_computes_the_same(family, monkeypatch, code_path):
    dense = predict(model := with_biases(FAMILIES[family]()))
    changed = only_rotated(model, monkeypatch)
    assert len(changed) == 4 and all(name.split(".")[-2][0] in "vo" for name in changed)
    np.testing.assert_allclose(predict(model), dense, atol=1e-4)


def test_a_weight_that_stays_dense_is_not_rotated_nor_is_its_partner(monkeypatch):
    assert only_rotated(MODELS["llama"](), monkeypatch, exclude=["*.0.*v_proj*", "*.1.*o_proj*"]) == set()


def test_heads_with_something_between_the_projections_are_not_rotated(monkeypatch):
    model = MODELS["llama"]()
    for block in model.llama.layers:
        block.self_attn.v_proj.register_forward_post_hook(lambda _, __, values: nn.functional.relu(values))
    assert only_rotated(model, monkeypatch) == set()


def test_rotation_lowers_the_error_of_pruning(monkeypatch):
    def error():
        dense = predict(model := MODELS["llama"]())
        pruned(model, "reconstruct", IDS, exclude=["*mlp*", "*q_proj*", "*k_proj*"])
        return np.square(predict(model) - dense).mean()

    rotated = error()
    monkeypatch.setattr(reconstruct, "rotate_heads", lambda *_: None)
    assert rotated < 0.9 * error()


def test_an_adapter_of_the_dense_model_loads_unless_it_meets_rotated_heads(tmp_path):
    for name in ("q_proj", "v_proj"):
        adapter = LoRAModel(MODELS["llama"](), LoRAConfig(target_modules=[f".*{name}"], r=2))
        adapter.save_pretrained(str(tmp_path / name))
    for method in ("wanda", "reconstruct"):
        pruned(model := MODELS["llama"](), method, IDS)
        model.save_pretrained(str(tmp_path / method))
    for base, name in [("wanda", "v_proj"), ("reconstruct", "q_proj")]:
        LoRAModel.from_pretrained(load_pretrained(tmp_path / base)[0], str(tmp_path / name))
    with pytest.raises(ASPError, match="pruning has rotated"):
        LoRAModel.from_pretrained(load_pretrained(tmp_path / "reconstruct")[0], str(tmp_path / "v_proj"))
    # An adapter may be saved without its model's config.
    (tmp_path / "v_proj/config.json").unlink()
    with pytest.raises(ASPError, match="pruning has rotated"):
        LoRAModel.from_pretrained(load_pretrained(tmp_path / "reconstruct")[0], str(tmp_path / "v_proj"))


def test_a_prefix_loads_only_on_heads_in_its_own_basis(tmp_path):
    models = {name: MODELS["llama"]() for name in ("dense", "wanda", "reconstruct")}
    for name, model in models.items():
        if name != "dense":
            pruned(model, name, IDS)
        sizes = {
            size: getattr(model.config, size)
            for size in ("num_attention_heads", "num_hidden_layers", "hidden_size")
        }
        config = PrefixConfig(num_prefix_tokens=2, **sizes)
        PrefixModelForCausalLM(model, config).save_pretrained(str(tmp_path / name))
    for base, prefix in [("wanda", "dense"), ("reconstruct", "reconstruct")]:
        PrefixModelForCausalLM.from_pretrained(models[base], str(tmp_path / prefix))
    pruned(models.setdefault("again", MODELS["llama"]()), "reconstruct", IDS[::-1, ::-1][:2].copy())
    for base, prefix in [
        ("again", "reconstruct"),
        ("reconstruct", "dense"),
        ("reconstruct", "wanda"),
        ("dense", "reconstruct"),
    ]:
        with pytest.raises(ASPError, match="rotated the attention heads"):
            PrefixModelForCausalLM.from_pretrained(models[base], str(tmp_path / prefix))


def test_rotated_projections_are_judged_together(tmp_path):
    dense = save(build("BertForSequenceClassification"), tmp_path / "source", pruned=False, tokenizer=True)
    export(dense, format="hf", allow_dense=True, output_dir=(dense := tmp_path / "dense"))
    sparse, text = tmp_path / "sparse", SENTENCES * 4
    prune(
        dense, calibration_file=text, exclude=["*linear*", "*q_proj*", "*k_proj*", "*.0.*"], output_dir=sparse
    )
    recover(sparse, teacher=dense, train_file=text, max_steps=2, output_dir=tmp_path / "recovered")
    result = compare(dense, tmp_path / "recovered", text_file=text, num_samples=64, layers=True)
    assert [layer["kl"] for layer in result.layers] == pytest.approx([result.kl] * 2, rel=1e-3)


def test_a_resumed_run_still_records_the_rotation(tmp_path):
    for resume in (None, str(tmp_path / "checkpoint-1")):
        callbacks = [ASPCallback(method="reconstruct", calibration_samples=4)]
        trainer = trainer_for(
            MODELS["llama"](), tmp_path, callbacks, max_steps=2, save_strategy="steps", save_steps=1
        )
        trainer.train(resume)
        assert trainer.model.config.asp["rotated"]
