"""Device memory and copies to the host in each parallel mode."""

import functools

import paddle
import pytest
from paddle import distributed
from paddlenlp.transformers.conversion_utils import get_tensor_parallel_merge_func

from paddlenlp_asp.storage.merge.tensors import merge_tensor
from tests.device import costs
from tests.device.costs import MODES, SPLIT_PARAM
from tests.device.meter import cost_of
from tests.device.ranks import on_devices
from tests.support import assert_same, is_2_4, linears

pytestmark = pytest.mark.device
SMALL = costs.LLAMA | {"num_hidden_layers": 2}
measure = functools.partial(costs.measure, config=SMALL)
VARIANTS = {
    "split_param, dense": (2, SPLIT_PARAM | {"asp": False}),
    "split_param, default budget": (2, SPLIT_PARAM | {"tp_merge_chunk_mb": 256}),
    "split_param, fused states": (
        2,
        SPLIT_PARAM | {"sharding_parallel_config": "split_param enable_fuse_optimizer_states"},
    ),
    "split_param, offloaded": (2, SPLIT_PARAM | {"offload_optim": True}),
}


@pytest.mark.parametrize("mode", MODES | VARIANTS)
@pytest.mark.exhaustive(cases="data|stage[12]|pipeline|split_param, .*|tensor x .*")
def test_a_save_and_a_resume_fit_where_a_step_does(mode, tmp_path):
    count, flags = (MODES | VARIANTS)[mode]
    result = measure(count, tmp_path, **flags)
    assert result.save_against_step <= 1.05
    assert result.resume_against_fresh_run <= 1.1
    assert result.copied_against_size <= 1.25
    for first, resumed in zip(result.first, result.resumed, strict=True):
        assert_same(first.weights, resumed.weights)
        assert all(map(is_2_4, linears(first.weights).values())) == flags.get("asp", True)


def test_master_weights_that_are_not_saved_are_not_copied(tmp_path):
    flags = SPLIT_PARAM | {"unified_checkpoint_config": "remove_master_weight"}
    assert measure(2, tmp_path, resumes=False, **flags).copied_against_size <= 1.05


def test_the_stock_trainer_needs_far_more_to_save_under_split_param(tmp_path):
    assert measure(2, tmp_path, "stock", resumes=False, **SPLIT_PARAM).save_against_step > 1.4


@pytest.mark.parametrize("mode", ["one device", "tensor", "split_param", "stage2", "stage3"])
@pytest.mark.exhaustive(cases="stage2|stage3")
def test_a_sparse_step_copies_no_more_to_the_host_than_a_dense_one(mode, tmp_path):
    count, flags = MODES[mode]
    learning = flags | {"asp_recipe": "sr_ste", "asp_mask_algo": "mask_2d_greedy"}
    runs = [("stock", flags), ("flags", flags), ("flags", learning)]
    for stock, fixed, learned in on_devices(count, costs.copies_in_step_and_log, tmp_path, runs):
        assert fixed[0] == learned[0] == stock[0]
        # The one more is asp_density.
        assert fixed[1] == stock[1] + 1


def merge_costs(budget):
    group = distributed.init_parallel_env()
    # A view of a larger buffer, as a weight is under sharding.
    weight = paddle.ones([3, 512, 1024])[1]
    action = functools.partial(get_tensor_parallel_merge_func(2, group.rank), is_column=True)
    return cost_of(lambda: merge_tensor(weight, action, group, 0, budget))


@pytest.mark.parametrize("budget", [10_000, 300_000])
def test_the_merge_keeps_its_budget_and_copies_each_value_once(budget):
    destination, sender = on_devices(2, merge_costs, budget)
    assert budget / 4 < destination.peak <= budget
    assert sender.peak <= 1024 and sender.host_bytes <= 1024
    assert 0 <= destination.host_bytes - 2 * 512 * 1024 * 4 <= 1024
