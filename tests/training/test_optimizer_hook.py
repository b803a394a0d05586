import copy

import numpy as np
import paddle
import pytest
from paddle import optimizer as optim

from paddlenlp_asp import ASPError, decorate, prune_model
from tests.support import (
    Tokens,
    assert_same,
    assert_trained_sparse,
    is_2_4,
    linears,
    llama,
    watch_forward,
    weights,
)

IDS = paddle.to_tensor(Tokens().ids)


def loss_of(model):
    return model(IDS[:, :-1], labels=IDS[:, 1:])[0]


def train(model, optimizer, steps=3):
    for _ in range(steps):
        loss_of(model).backward()
        optimizer.step()
        optimizer.clear_grad()


class HandWritten(optim.Optimizer):
    """Goes around Paddle's own update machinery."""

    def step(self):
        for weight in self._parameter_list:
            weight.set_value(weight - 0.1 * weight.grad)


def in_groups(parameters):
    groups = [
        {"params": parameters[:5], "weight_decay": 0.1},
        {"params": parameters[5:], "learning_rate": 0.5},
    ]
    return optim.AdamW(0.01, parameters=groups, grad_clip=paddle.nn.ClipGradByGlobalNorm(0.1))


NAMES = "SGD Momentum Adam AdamW Adamax Adagrad Adadelta RMSProp Lamb NAdam RAdam Rprop ASGD"
OPTIMIZERS = {
    name: lambda p, name=name: getattr(optim, name)(0.1, parameters=p) for name in NAMES.split()
} | {
    "groups": in_groups,
    "multi_tensor": lambda p: optim.Adam(0.01, parameters=p, use_multi_tensor=True),
    "look_ahead": lambda p: paddle.incubate.LookAhead(optim.SGD(0.1, parameters=p), k=2),
    "hand_written": lambda p: HandWritten(0.1, parameters=p),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_keeps_the_pattern_and_learns(name):
    model = llama()
    before, seen = weights(model), watch_forward(model)
    prune_model(model)
    optimizer = OPTIMIZERS[name](model.parameters())
    assert decorate(optimizer) is optimizer
    train(model, optimizer)
    assert all(seen)
    assert_trained_sparse(weights(model), before)


def test_lbfgs_searches_among_sparse_models():
    model = llama()
    before, seen = weights(model), watch_forward(model)
    prune_model(model)
    optimizer = decorate(
        optim.LBFGS(max_iter=4, line_search_fn="strong_wolfe", parameters=model.parameters())
    )

    def closure():
        optimizer.clear_grad()
        loss = loss_of(model)
        loss.backward()
        return loss

    start = float(optimizer.step(closure))
    assert float(loss_of(model)) < start - 0.1
    assert all(seen)
    assert_trained_sparse(weights(model), before)


def test_equals_masking_by_hand_in_either_order():
    reference = llama()
    prune_model(reference)
    masks = {name: w != 0 for name, w in linears(weights(reference)).items()}
    optimizer = optim.AdamW(0.01, parameters=reference.parameters())
    for _ in range(3):
        train(reference, optimizer, 1)
        for name, mask in masks.items():
            reference.state_dict()[name].set_value(weights(reference)[name] * mask)

    for prune_first in (True, False):
        model = llama()
        if prune_first:
            prune_model(model)
        optimizer = decorate(decorate(optim.AdamW(0.01, parameters=model.parameters())))
        if not prune_first:
            prune_model(model)
        train(model, optimizer)
        assert_same(weights(model), weights(reference))


@pytest.mark.parametrize("name", ["AdamW", "look_ahead"])
def test_pruning_after_dense_steps(name):
    model = llama()
    optimizer = decorate(OPTIMIZERS[name](model.parameters()))
    train(model, optimizer, 3)
    dense = weights(model)
    assert all(w.all() for w in linears(dense).values())
    prune_model(model)
    train(model, optimizer, 3)
    assert_trained_sparse(weights(model), dense)


def test_minimize():
    model = llama()
    before = weights(model)
    prune_model(model)
    optimizer = decorate(optim.Adam(0.01, parameters=model.parameters()))
    loss = loss_of(model)
    loss.backward()
    optimizer.minimize(loss)
    assert_trained_sparse(weights(model), before)


def test_weights_loaded_after_pruning_bring_their_own_mask():
    saved, model = llama(seed=1), llama()
    prune_model(saved)
    prune_model(model)
    optimizer = decorate(optim.AdamW(0.01, parameters=model.parameters()))
    model.set_state_dict(saved.state_dict())
    train(model, optimizer)
    assert_trained_sparse(weights(model), weights(saved))


def test_two_models_with_the_same_names_stay_apart():
    sparse, other, dense = llama(), llama(seed=1), llama()
    before = weights(other)
    prune_model(sparse, exclude="*q_proj*")
    prune_model(other)
    for model in (sparse, other, dense):
        train(model, decorate(optim.AdamW(0.01, parameters=model.parameters())))
    assert_trained_sparse(weights(other), before)
    assert all(is_2_4(w) != ("q_proj" in name) for name, w in linears(weights(sparse)).items())
    assert all(np.all(w) for w in linears(weights(dense)).values())


def test_half_of_the_recipe_is_not_silent(log):
    model = llama()
    prune_model(model)
    train(model, decorate(optim.SGD(0.1, parameters=model.parameters())))
    assert "dense" not in log.text

    model = llama()
    prune_model(model)
    train(model, optim.SGD(0.1, parameters=model.parameters()))
    assert log.text.count("without decorate") == 1

    model = llama()
    train(model, decorate(optim.SGD(0.1, parameters=model.parameters())))
    assert log.text.count("no pruned weight") == 1


def test_not_an_optimizer():
    with pytest.raises(ASPError, match="not LlamaForCausalLM"):
        decorate(llama())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_master_weights_on_a_gpu(dtype):
    model = llama()
    optimizer = optim.AdamW(0.01, parameters=model.parameters())
    model, optimizer = paddle.amp.decorate(model, optimizer, level="O2", dtype=dtype)
    report = prune_model(model)
    with paddle.amp.auto_cast(level="O2", dtype=dtype):
        train(model, decorate(optimizer))
    for name in report.pruned:
        weight = model.state_dict()[name]
        assert weight.asp_mask.keep.place.is_gpu_place()
        assert is_2_4(optimizer.state_dict()["master_weights"][weight.name].numpy())


def test_weights_loaded_between_steps_bring_their_own_mask():
    model, other = llama(), llama(seed=1)
    prune_model(model)
    prune_model(other)
    optimizer = decorate(paddle.optimizer.AdamW(1e-2, parameters=model.parameters()))
    ids = paddle.to_tensor(Tokens().ids)
    for state in (model.state_dict(), other.state_dict()):
        model.set_state_dict(state)
        model(ids, labels=ids)[0].backward()
        optimizer.step()
        optimizer.clear_grad()
    assert_trained_sparse(weights(model), weights(other))
    twin = copy.deepcopy(model)
    twin.set_state_dict(other.state_dict())
    assert_same(weights(twin), weights(other))
    assert_trained_sparse(weights(model), weights(other))
