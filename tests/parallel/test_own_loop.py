"""prune_model and decorate around Fleet's wrappers, in any order."""

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet, sharding
from paddle.distributed.fleet.utils import mix_precision_utils

from paddlenlp_asp import decorate, prune_model
from paddlenlp_asp.runtime import optimizers
from tests.parallel import job
from tests.parallel.checks import STAGE1, assert_close, split_param, stage1
from tests.ranks import on_ranks
from tests.support import Tokens, assert_trained_sparse

pytestmark = pytest.mark.slow
MODES = {
    "data": {},
    "stage1": STAGE1,
    "fusion": stage1("enable_stage1_tensor_fusion"),
    "split_param": split_param(),
    "stage2": {"sharding": "stage2"},
    "stage3": {"sharding": "stage3"},
}


def wrapped(args, model, optimizer):
    if args.world_size == 1:
        return model, optimizer
    stage = "".join(option.value for option in args.sharding)
    if level := {"stage2": "os_g", "stage3": "p_g_os"}.get(stage):
        return sharding.group_sharded_parallel(model, optimizer, level)[:2]
    if args.amp_master_grad:
        mix_precision_utils.MixPrecisionLayer(model, "bfloat16")
        optimizer = mix_precision_utils.MixPrecisionOptimizer(optimizer)
    return fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)


def loop(folder, order, flags):
    args = job.arguments(folder, **flags)
    model = bare = job.build(args)
    optimizer = paddle.optimizer.AdamW(1e-3, epsilon=1e-6, parameters=model.parameters())
    with job.small_shards():
        for action in order.split():
            if action == "prune":
                prune_model(bare)
            elif action == "decorate":
                decorate(optimizer)
            else:
                model, optimizer = wrapped(args, model, optimizer)
    for batch in np.split(Tokens().ids, 3):
        ids = paddle.to_tensor(batch[args.dataset_rank :: args.dataset_world_size])
        model(ids[:, :-1], labels=ids[:, 1:])[0].backward()
        optimizer.step()
        optimizer.clear_grad()
    if wrapper := optimizers.stage3_wrapper(optimizer):
        wrapper.get_all_parameters()
    return {name: job.values(weight) for name, weight in bare.state_dict().items()}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    weights = on_ranks(1, loop, tmp_path_factory.mktemp("loop"), "prune decorate", {})[0]
    assert_trained_sparse(weights, job.initial_weights("Llama", job.SIZES))
    return weights


@pytest.mark.parametrize("order", ["prune decorate wrap", "wrap prune decorate"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.exhaustive(cases="(data|fusion|stage2)-wrap.*|(stage1|split_param|stage3)-prune.*")
def test_equals_one_process(mode, order, reference, tmp_path):
    for weights in on_ranks(2, loop, tmp_path, order, MODES[mode]):
        assert_close(weights, reference)
