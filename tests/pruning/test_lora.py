import copy
import shutil

import numpy as np
import paddle
import pytest
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.transformers import AutoModelForCausalLM

from paddlenlp_asp import (
    ASPCallback,
    ASPError,
    ASPTrainer,
    ASPTrainingArguments,
    load_pretrained,
    prune_model,
)
from tests.ranks import on_ranks
from tests.support import Tokens, assert_same, is_2_4, llama, trainer_for, weights

IDS = Tokens().ids


def with_adapters(model, **config):
    return LoRAModel(model, LoRAConfig(target_modules=[".*_proj"], r=2, lora_alpha=8, **config))


def logits(model):
    model.eval()
    return model(paddle.to_tensor(IDS[:, :-1]))[0].numpy()


def bases(model):
    return {name: w for name, w in weights(model).items() if name.endswith("_proj.weight")}


def train_by_hand(model):
    model.train()
    optimizer = paddle.optimizer.Adam(0.02, parameters=model.parameters())
    for _ in range(3):
        model(paddle.to_tensor(IDS[:, :-1]), labels=paddle.to_tensor(IDS[:, 1:]))[0].backward()
        optimizer.step()
        optimizer.clear_grad()


def assert_merges_sparse(model, untrained):
    before, trained = bases(model), logits(model)
    assert abs(trained - untrained).max() > 0.1
    model.merge()
    model.merge()
    np.testing.assert_allclose(logits(model), trained, atol=1e-4)
    for name, weight in bases(model).items():
        assert is_2_4(weight)
        np.testing.assert_array_equal(weight != 0, before[name] != 0)
        assert (weight != before[name]).any()
    model.unmerge()
    np.testing.assert_allclose(logits(model), trained, atol=1e-4)
    assert all(map(is_2_4, bases(model).values()))


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"lora_dropout": 0.2},
        {"rslora": True},
        {"lora_use_mixer": True},
        {"use_mora": True},
        {"use_quick_lora": True},
    ],
)
def test_adapters_added_after_pruning(config):
    prune_model(model := llama())
    untrained, model = logits(model), with_adapters(model, **config)
    train_by_hand(model)
    assert_merges_sparse(model, untrained)


def test_dropout_touches_the_adapter_alone_and_the_bias_counts_once():
    paddle.seed(0)
    model = paddle.nn.Sequential(paddle.nn.Linear(8, 4, bias_attr=paddle.nn.initializer.Constant(1)))
    model.config = llama().config
    prune_model(model)
    inputs = paddle.randn([5, 8])
    expected = model(inputs).numpy()
    adapted = LoRAModel(model, LoRAConfig(target_modules=["0"], r=2, lora_dropout=0.5))
    np.testing.assert_allclose(adapted(inputs).numpy(), expected, atol=1e-6)


@pytest.mark.parametrize("unified", [False, True])
def test_under_the_trainer_then_loaded_onto_the_pruned_model(unified, tmp_path):
    prune_model(base := llama())
    model = with_adapters(llama())
    trainer = trainer_for(
        model,
        tmp_path / "adapter",
        [ASPCallback(distill=True, method="magnitude")],
        unified_checkpoint=unified,
    )
    trainer.train()
    trainer.save_model()
    loaded = LoRAModel.from_pretrained(
        load_pretrained(tmp_path / "adapter/pruned_base")[0], str(tmp_path / "adapter")
    )
    np.testing.assert_allclose(logits(loaded), logits(model), atol=1e-6)
    assert_merges_sparse(loaded, logits(base))
    loaded.merge()
    loaded.restore_original_model().save_pretrained(tmp_path / "merged")
    np.testing.assert_allclose(logits(load_pretrained(tmp_path / "merged")[0]), logits(model), atol=1e-4)


def test_a_saved_pruned_model_and_a_copy_need_no_callback(tmp_path):
    prune_model(base := llama())
    base.save_pretrained(tmp_path)
    train_by_hand(model := with_adapters(load_pretrained(tmp_path)[0]))
    np.testing.assert_array_equal(logits(twin := copy.deepcopy(model)), logits(model))
    assert_merges_sparse(twin, logits(base))


def test_with_asp_off_adapters_stay_masked_and_say_so(tmp_path):
    prune_model(base := llama())
    trainer_for(model := with_adapters(base), tmp_path, classes=(ASPTrainer, ASPTrainingArguments)).train()
    assert model.config.asp["masked_adapters"]
    assert_merges_sparse(model, logits(llama()))


def test_an_adapter_loads_only_as_it_was_trained(tmp_path, log):
    prune_model(masked := with_adapters(llama()))
    masked.save_pretrained(str(tmp_path / "masked"))
    with pytest.raises(ASPError, match="this one is dense"):
        LoRAModel.from_pretrained(llama(), str(tmp_path / "masked"))
    prune_model(base := llama())
    (twin := llama()).set_state_dict(base.state_dict())
    train_by_hand(plain := with_adapters(twin))
    plain.save_pretrained(str(tmp_path / "plain"))
    np.testing.assert_allclose(
        logits(LoRAModel.from_pretrained(base, str(tmp_path / "plain"))), logits(plain), atol=1e-6
    )
    assert "trained without masks" in log.text and not hasattr(base.config, "asp")


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_run_saves_its_pruned_base_unless_a_folder_has_it(is_saved, tmp_path):
    prune_model(base := llama(), method="sparsegpt", calibration=IDS)
    pruned = weights(base)
    if is_saved:
        base.save_pretrained(tmp_path / "base")
    trainer_for(with_adapters(base), tmp_path, [ASPCallback]).train()
    assert (tmp_path / "pruned_base").exists() != is_saved
    assert_same(weights(load_pretrained(tmp_path / ("base" if is_saved else "pruned_base"))[0]), pruned)


def test_a_masked_adapter_is_rejected_on_another_pruned_base(tmp_path):
    prune_model(base := llama(), method="sparsegpt", calibration=IDS)
    trainer_for(with_adapters(base), tmp_path, [ASPCallback], save_strategy="steps", save_steps=3).train()
    prune_model(other := llama())
    with pytest.raises(ASPError, match="other weights"):
        LoRAModel.from_pretrained(copy.deepcopy(other), str(tmp_path / "checkpoint-3"))
    with pytest.raises(ASPError, match="other weights"):
        trainer_for(with_adapters(other), tmp_path, [ASPCallback]).train(str(tmp_path / "checkpoint-3"))
    shutil.rmtree(tmp_path / "pruned_base")
    with pytest.raises(ASPError, match="other weights"):
        trainer_for(with_adapters(llama()), tmp_path, [ASPCallback]).train(str(tmp_path / "checkpoint-3"))


@pytest.mark.parametrize("settings", [{}, {"start_step": 2, "distill": True}])
def test_the_callback_calibrates_under_an_adapter_and_resumes_on_that_base(settings, tmp_path):
    def trained(checkpoint, folder=tmp_path):
        model = with_adapters(llama())
        callback = ASPCallback(method="reconstruct", **settings)
        trainer_for(model, folder, [callback], save_strategy="steps", save_steps=3).train(checkpoint)
        return model

    model = trained(None)
    base, _ = load_pretrained(tmp_path / "pruned_base")
    prune_model(by_magnitude := llama())
    dense = logits(llama())
    assert all(map(is_2_4, bases(base).values()))
    assert np.square(logits(base) - dense).mean() < 0.8 * np.square(logits(by_magnitude) - dense).mean()
    adapted = LoRAModel.from_pretrained(base, str(tmp_path / "checkpoint-6"))
    np.testing.assert_allclose(logits(adapted), logits(model), atol=1e-5)
    assert_same(weights(trained(str(tmp_path / "checkpoint-3"))), weights(model))
    assert_same(weights(trained(str(tmp_path / "checkpoint-3"), tmp_path / "other")), weights(model))
    assert_same(bases(load_pretrained(tmp_path / "other/pruned_base")[0]), bases(model.model))


def error_of_paddlenlp_alone(base, adapter):
    with pytest.raises(TypeError) as error:
        LoRAModel.from_pretrained(AutoModelForCausalLM.from_pretrained(str(base)), str(adapter))
    return str(error.value)


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.slow
def test_paddlenlp_alone_refuses_a_masked_adapter(unified, tmp_path):
    prune_model(base := llama())
    trainer = trainer_for(with_adapters(base), tmp_path, [ASPCallback], unified_checkpoint=unified)
    trainer.train()
    trainer.save_model()
    assert "load_pretrained" in on_ranks(1, error_of_paddlenlp_alone, tmp_path / "pruned_base", tmp_path)[0]


def test_adapters_of_a_dense_model_are_left_alone():
    prune_model(llama())
    model = with_adapters(llama())
    before = bases(model)
    train_by_hand(model)
    model.merge()
    assert all((weight != before[name]).all() for name, weight in bases(model).items())


def test_a_mask_that_a_frozen_weight_could_not_learn_is_rejected(tmp_path):
    with pytest.raises(ASPError, match="LoRA freezes"):
        trainer_for(with_adapters(llama()), tmp_path, [ASPCallback(recipe="sr_ste")])


def test_pissa_is_rejected_in_either_order():
    with pytest.raises(ASPError, match="pissa rewrites"):
        prune_model(with_adapters(llama(), pissa=True))
    prune_model(model := llama())
    with pytest.raises(ASPError, match="pissa rewrites"):
        with_adapters(model, pissa=True)


def test_a_run_that_prunes_again_saves_the_base_that_its_adapter_has(tmp_path):
    def trained(method, checkpoint):
        model = with_adapters(llama())
        callback = ASPCallback(method=method, start_step=4)
        trainer_for(model, tmp_path, [callback], save_strategy="steps", save_steps=3).train(checkpoint)
        return bases(model.model)

    first = trained("wanda", None)
    second = trained("reconstruct", str(tmp_path / "checkpoint-3"))
    assert all((first[name] != second[name]).any() for name in first)
    assert_same(bases(load_pretrained(tmp_path / "pruned_base")[0]), second)


def test_calibration_keeps_what_an_adapter_has_learned(tmp_path):
    def pruned(model, folder):
        callback = ASPCallback(method="sparsegpt", calibration_samples=12)
        trainer_for(model, folder, [callback], max_steps=1, learning_rate=0).train()
        return logits(model)

    train_by_hand(adapted := with_adapters(llama()))
    merged = copy.deepcopy(adapted)
    merged.merge()
    expected = pruned(merged.restore_original_model(), tmp_path / "merged")
    np.testing.assert_allclose(pruned(adapted, tmp_path / "adapted"), expected, atol=1e-3)
