"""Ways in which a sparse model could turn dense, or lose inputs, without a word."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn
from paddlenlp.peft import LoKrConfig, LoKrModel, PrefixConfig, PrefixModelForCausalLM, VeRAConfig, VeRAModel

from paddlenlp_asp import ASPCallback, ASPError, check_sparsity, decorate, load_pretrained, prune_model
from tests.support import Tokens, assert_trained_sparse, is_2_4, linears, llama, trainer_for, weights

IDS = paddle.to_tensor(Tokens().ids)


def train(model, wrap=decorate):
    model.train()
    optimizer = wrap(paddle.optimizer.Adam(0.02, parameters=model.parameters()))
    for _ in range(2):
        model(IDS[:, :-1], labels=IDS[:, 1:])[0].backward()
        optimizer.step()
        optimizer.clear_grad()


@pytest.fixture(params=["loaded", "copied", "loaded and copied"])
def sparse(request, tmp_path):
    prune_model(model := llama())
    if "loaded" in request.param:
        model.save_pretrained(str(tmp_path))
        model = load_pretrained(tmp_path)[0]
    return copy.deepcopy(model) if "copied" in request.param else model


def test_decorate_keeps_the_mask(sparse, log):
    train(sparse)
    assert_trained_sparse(weights(sparse), weights(llama()))
    assert "without decorate" not in log.text


def test_a_model_that_came_sparse_stays_so_without_decorate(sparse):
    train(sparse, wrap=lambda optimizer: optimizer)
    assert_trained_sparse(weights(sparse), weights(llama()))


def test_after_prune_model_training_without_decorate_warns_once(log):
    prune_model(model := llama())
    train(model, wrap=lambda optimizer: optimizer)
    assert log.text.count("without decorate") == 1 and not any(map(is_2_4, linears(weights(model)).values()))


def test_a_weight_that_the_run_excludes_trains_dense(sparse, tmp_path):
    trainer_for(sparse, tmp_path / "out", [ASPCallback(exclude="*.up_proj.*")]).train()
    for name, weight in linears(weights(sparse)).items():
        assert is_2_4(weight) != ("up_proj" in name)


@pytest.mark.parametrize("kind", ["LoKr", "VeRA"])
def test_other_adapters_are_rejected_by_name_in_either_order(kind, tmp_path):
    def adapted(model):
        if kind == "VeRA":
            return VeRAModel(model, VeRAConfig(target_modules=[".*q_proj"], r=2, vera_alpha=2))
        model.config.save_pretrained(base := str(tmp_path / "base"))
        return LoKrModel(model, LoKrConfig(base_model_name_or_path=base, target_modules=[".*q_proj"]))

    message = f"The {kind} adapter on .*q_proj cannot be masked"
    with pytest.raises(ASPError, match=message):
        trainer_for(adapted(llama()), tmp_path, [ASPCallback]).train()
    prune_model(model := llama())
    with pytest.raises(ASPError, match=message):
        adapted(model)
    assert prune_model(adapted(llama()), exclude="*q_proj*").pruned


class Subclassed(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.weight.stop_gradient = True
        self.update = self.create_parameter([16, 16])


class Wrapping(nn.Layer):
    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(16, 16), nn.Linear(16, 2), nn.Linear(2, 16)
        self.base.weight.stop_gradient = True


@pytest.mark.parametrize("adapter", [Subclassed, Wrapping])
def test_an_unknown_adapter_is_rejected(adapter):
    model = llama()
    model.llama.layers[0].self_attn.q_proj = adapter()
    with pytest.raises(ASPError, match=f"The {adapter.__name__} adapter"):
        prune_model(model)


def test_an_adapter_that_follows_its_layer_is_accepted():
    assert prune_model(nn.Sequential(Wrapping()), include="*base*").pruned
    (bottleneck := Wrapping()).activation = nn.ReLU()
    assert prune_model(nn.Sequential(bottleneck)).pruned


def test_prefix_tuning_needs_a_base_that_was_pruned_first(tmp_path):
    config = PrefixConfig(num_prefix_tokens=2, num_attention_heads=2, num_hidden_layers=2, hidden_size=16)
    config.prefix_projection, config.prefix_projection_hidden_size = True, 16
    with pytest.raises(ASPError, match="Prefix tuning saves only the prefix"):
        trainer_for(PrefixModelForCausalLM(llama(), config), tmp_path, [ASPCallback]).train()
    assert not [
        name for name in prune_model(PrefixModelForCausalLM(llama(), config)).pruned if "prefix" in name
    ]


@pytest.mark.parametrize("algo", ["mask_1d", "mask_2d_greedy", "mask_2d_best"])
@pytest.mark.parametrize("pattern", ["2:4", "1:4"])
def test_a_layer_that_starts_as_zeros_keeps_all_its_inputs(pattern, algo, code_path):
    paddle.seed(0)
    layer = nn.Linear(16, 8, nn.initializer.Constant(0))
    prune_model(layer, pattern=pattern, mask_algo=algo)
    optimizer = decorate(paddle.optimizer.SGD(0.1, layer.parameters()))
    (layer(paddle.randn([4, 16])) * paddle.randn([4, 8])).sum().backward()
    optimizer.step()
    learned = layer.weight.numpy()
    assert check_sparsity(learned, pattern, algo)
    assert ((learned != 0).sum(1) == 2 * int(pattern[0])).all()


def test_so_it_does_under_sr_ste(tmp_path):
    model = llama()
    (weight := model.llama.layers[0].mlp.down_proj.weight).set_value(np.zeros(weight.shape, "float32"))
    trainer_for(model, tmp_path, [ASPCallback(recipe="sr_ste")], warmup_steps=3).train()
    assert is_2_4(weight.numpy()) and weight.numpy().any(1).all()
