from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn, static
from paddle.distributed import fleet
from paddlenlp.utils.log import logger

from paddlenlp_asp import ASPCallback, ASPError, check_sparsity, decorate, distributed_optimizer, prune_model
from tests.parallel import job
from tests.ranks import on_ranks
from tests.support import assert_trained_sparse, bert, is_2_4, trainer_for, weights

RNG = np.random.default_rng(0)
FEED = {"ids": RNG.integers(0, 8, (16, 4)), "image": RNG.random((16, 8, 3, 3), "float32")}


def build(make_optimizer):
    paddle.enable_static()
    paddle.seed(0)
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup):
        layers = nn.Embedding(8, 2), nn.Conv2D(8, 8, 3), nn.Linear(8, 6), nn.Linear(6, 1)
        embedded = layers[0](static.data("ids", [16, 4], "int64")).flatten(1)
        features = embedded + layers[1](static.data("image", [16, 8, 3, 3])).flatten(1)
        loss = (layers[3](layers[2](features).tanh()) - 1).square().mean()
        make_optimizer().minimize(loss)
    return main, startup, loss


def stored(name):
    return np.array(static.global_scope().find_var(name).get_tensor())


def through_decorate():
    return decorate(paddle.optimizer.AdamW(0.01, grad_clip=nn.ClipGradByGlobalNorm(1.0)))


def through_fleet(**features):
    strategy = fleet.DistributedStrategy()
    for name, value in ({"asp": True} | features).items():
        setattr(strategy, name, value)
    fleet.init(is_collective=True, strategy=strategy)
    return distributed_optimizer(paddle.optimizer.Momentum(0.05), strategy)


def train(make_optimizer, dense_steps, folder):
    main, startup, loss = build(make_optimizer)
    executor = static.Executor()
    executor.run(startup)
    for _ in range(dense_steps):
        executor.run(main, FEED, [loss])
    assert stored("linear_0.w_0").all()
    report = prune_model(main)
    pruned = {name: stored(name) for name in report.pruned}
    losses = [executor.run(main, FEED, [loss])[0] for _ in range(5)]
    static.save(main, str(folder / "model"))
    executor.run(startup)
    static.load(main, str(folder / "model"), executor)
    losses += [executor.run(main, FEED, [loss])[0] for _ in range(5)]
    return report.skipped, pruned, {name: stored(name) for name in pruned}, losses


@pytest.mark.parametrize("dense_steps", [0, 2])
@pytest.mark.parametrize("make_optimizer", [through_decorate, through_fleet])
def test_a_program_keeps_the_pattern_through_a_save_and_a_load(make_optimizer, dense_steps, tmp_path):
    ((skipped, pruned, trained, losses),) = on_ranks(1, train, make_optimizer, dense_steps, tmp_path)
    assert skipped == {"embedding_0.w_0": "embedding", "linear_1.w_0": "input size 6 is not a multiple of 4"}
    assert sorted(pruned) == ["conv2d_0.w_0", "linear_0.w_0"]
    for name, start in pruned.items():
        assert check_sparsity(trained[name])
        np.testing.assert_array_equal(trained[name] != 0, start != 0)
        assert (trained[name] != start)[start != 0].all()
    assert is_2_4(trained["linear_0.w_0"])
    assert min(losses[1:]) < losses[0]


def from_a_dense_checkpoint(folder):
    main, startup, loss = build(paddle.optimizer.AdamW)
    executor = static.Executor()
    executor.run(startup)
    executor.run(main, FEED, [loss])
    static.save(main, str(folder / "dense"))
    paddle.utils.unique_name.switch()
    main, startup, loss = build(through_decorate)
    executor.run(startup)
    static.load(main, str(folder / "dense"), executor)
    with mock.patch.object(logger, "warning") as warning:
        executor.run(main, FEED, [loss])
    prune_model(main)
    static.load(main, str(folder / "dense"), executor)
    loaded = stored("linear_0.w_0")
    executor.run(main, FEED, [loss])
    return str(warning.call_args), loaded, stored("linear_0.w_0")


def test_a_dense_checkpoint_loads_before_or_after_pruning(tmp_path):
    ((warning, loaded, trained),) = on_ranks(1, from_a_dense_checkpoint, tmp_path)
    assert "trains dense until prune_model" in warning
    assert is_2_4(loaded)
    np.testing.assert_array_equal(trained != loaded, loaded != 0)


def convolutions_through_a_clone():
    paddle.enable_static()
    signal = nn.Conv1D(8, 8, 3)(static.data("signal", [2, 8, 5]))
    loss = nn.Conv2DTranspose(8, 4, 2)(signal.unsqueeze(-1)).square().mean()
    for_testing = static.default_main_program().clone()
    through_decorate().minimize(loss)
    executor = static.Executor()
    executor.run(static.default_startup_program())
    before = {name: stored(name) for name in prune_model(for_testing).pruned}
    executor.run(feed={"signal": RNG.random((2, 8, 5), "float32")}, fetch_list=[loss])
    return [((stored(name) != 0).mean(), (stored(name) != start).mean()) for name, start in before.items()]


def test_convolutions_and_pruning_a_clone():
    assert on_ranks(1, convolutions_through_a_clone) == [[(0.5, 0.5)] * 2]


def mistake(kind):
    makers = {
        "undecorated": paddle.optimizer.SGD,
        "amp": lambda: through_fleet(amp=True),
        "ranks": through_fleet,
    }
    if kind == "old IR":
        paddle.set_flags({"FLAGS_enable_pir_api": False})
        paddle.enable_static()
        through_decorate()
    main, startup, _ = build(makers.get(kind, through_decorate))
    if kind != "early":
        static.Executor().run(startup)
    prune_model(main, exclude="*.w_9" if kind == "glob" else None)


def static_on_ranks():
    paddle.enable_static()
    through_decorate()


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("early", "run the start-up program before prune_model"),
        ("undecorated", "decorate(optimizer).minimize(loss)"),
        ("amp", "strategy.amp"),
        ("glob", "matches no weight"),
        ("old IR", "FLAGS_enable_pir_api"),
    ],
)
def test_mistakes(kind, message):
    assert message in on_ranks(1, job.rejection, mistake, kind)[0]


@pytest.mark.slow
def test_several_ranks_are_rejected():
    assert all("on several ranks" in rejection for rejection in on_ranks(2, job.rejection, static_on_ranks))


def train_to_static(folder):
    model = bert()
    before = weights(model)
    trainer_for(model, folder, [ASPCallback], to_static=True).train()
    return weights(model), before


def test_the_trainer_with_to_static(tmp_path):
    assert_trained_sparse(*on_ranks(1, train_to_static, tmp_path)[0])


def test_distributed_optimizer_before_fleet_init():
    with pytest.raises(ASPError, match=r"fleet\.init"):
        distributed_optimizer(paddle.optimizer.SGD(parameters=nn.Linear(4, 4).parameters()))
