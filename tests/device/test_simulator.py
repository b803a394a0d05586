"""The instrument itself: if it counted wrongly, the other tests here would prove nothing."""

import paddle
import pytest
from paddle import distributed
from paddle.distributed.fleet.utils import tensor_fusion_helper

from paddlenlp_asp import enable_cpu_parallel
from tests.device import simulator
from tests.device.meter import Cost, cost_of
from tests.device.ranks import on_devices
from tests.ranks import on_ranks


def allocate_and_copy():
    cost = cost_of(lambda: paddle.ones([1024]).cpu())
    simulator.counters().capacity = simulator.counters().live + 8192
    fits = paddle.ones([2048])
    with pytest.raises(OSError, match="CustomDevice"):
        paddle.ones([1])
    return cost, fits.place.is_custom_place()


@pytest.mark.device
def test_it_counts_and_rejects_past_its_capacity():
    assert on_devices(1, allocate_and_copy) == [(Cost(peak=4096, host_copies=1, host_bytes=4096), True)]


def reduce_and_gather(dtype):
    rank = distributed.init_parallel_env().rank
    total, gathered = paddle.full([70_000], rank + 1, dtype), []
    distributed.all_gather(gathered, total[:1])
    distributed.all_reduce(total)
    return set(total.astype("float32").tolist()), paddle.concat(gathered).astype("float32").tolist()


@pytest.mark.device
@pytest.mark.parametrize("dtype", ["bfloat16", "int64"])
def test_collectives_on_three_ranks(dtype):
    assert on_devices(3, reduce_and_gather, dtype) == [({6}, [1, 2, 3])] * 3


def cpu_backend_is_installed():
    enable_cpu_parallel()
    return "cpu" in tensor_fusion_helper.alignment


@pytest.mark.device
def test_the_cpu_backend_stays_out_of_it():
    assert on_devices(1, cpu_backend_is_installed) + on_ranks(1, cpu_backend_is_installed) == [0, 1]


def test_without_a_compiler_it_says_why(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "needs a C++ compiler, and there is no no-such-compiler" in simulator.obstacle()
