"""strategy.asp in a Fleet loop."""

import contextlib
import io
import re
import runpy

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet

from paddlenlp_asp import distributed_optimizer, enable_cpu_parallel, prune_model
from tests.parallel import job
from tests.parallel.checks import assert_close
from tests.ranks import on_ranks
from tests.support import ROOT, is_2_4


def loop(asp=True, sharding=False, half=False, overflow=False):
    enable_cpu_parallel()
    rank, count = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
    strategy = fleet.DistributedStrategy()
    strategy.asp, strategy.amp = asp, half
    strategy.amp_configs = {"use_pure_fp16": half}
    strategy.hybrid_configs = {"dp_degree": 1} | {"sharding_degree" if sharding else "dp_degree": count}
    fleet.init(is_collective=True, strategy=strategy)
    # Each rank starts from other weights, and so prunes to another mask, until rank 0's arrive.
    paddle.seed(rank)
    network = paddle.nn.Sequential(paddle.nn.Linear(8, 16), paddle.nn.Tanh(), paddle.nn.Linear(16, 4))
    if half:
        paddle.amp.decorate(network, level="O2")
    prune_model(network)
    optimizer = paddle.optimizer.AdamW(
        0.01, epsilon=1e-4, parameters=network.parameters(), multi_precision=half
    )
    optimizer = distributed_optimizer(optimizer, strategy)
    model = fleet.distributed_model(network) if count > 1 else network
    scaler = paddle.amp.GradScaler(half, init_loss_scaling=8)
    batches = np.random.default_rng(0).random((4, 8, 8), "float32")
    batches[1, 1] = np.inf if overflow else batches[1, 1]
    for batch in batches:
        with paddle.amp.auto_cast(half, level="O2"):
            loss = model(paddle.to_tensor(batch[rank::count])).astype("float32").square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
    return {name: job.values(weight) for name, weight in network.state_dict().items() if "weight" in name}


@pytest.mark.parametrize("half", [False, True], ids=["fp32", "amp"])
@pytest.mark.parametrize("sharding", [False, True], ids=["data", "sharding"])
def test_equals_one_process(sharding, half):
    (reference,) = on_ranks(1, loop, half=half)
    assert all(map(is_2_4, reference.values()))
    first, second = on_ranks(2, loop, sharding=sharding, half=half)
    assert_close(first, second, tolerance=0)
    assert_close(first, reference, tolerance=2e-3 if half else 1e-5)


def test_a_plain_scaler_skips_on_every_rank():
    (reference,) = on_ranks(1, loop, half=True, overflow=True)
    assert all(map(is_2_4, reference.values()))
    for weights in on_ranks(2, loop, sharding=True, half=True, overflow=True):
        assert_close(weights, reference, tolerance=2e-3)


def test_without_the_flag_it_is_fleets_own():
    assert all(weight.all() for weight in on_ranks(2, loop, asp=False)[0].values())


def run_the_example():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(ROOT / "examples/fleet_loop.py"))
    return re.findall(r"loss (\S+), 2:4: (\w+)", printed.getvalue())


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.slow
def test_the_example(count):
    for lines in on_ranks(count, run_the_example):
        assert [sparse for _, sparse in lines] == ["True"] * 3
        assert float(lines[-1][0]) < float(lines[0][0]) / 2
