"""A sparse run saved at tensor degree 2, resumed under another layout."""

import contextlib

import pytest

from tests.parallel import job
from tests.parallel.checks import (
    OVERLAP,
    STAGE1,
    TENSOR,
    assert_close,
    assert_equals_one_process,
    one_process,
)
from tests.ranks import RankError, on_ranks

pytestmark = pytest.mark.slow
RUN = {"config": {"intermediate_size": 96}, "max_steps": 6}
SAVING = {"save_strategy": "steps", "save_steps": 2}
LAYOUTS = {
    "one process": (1, {}),
    "data": (2, {}),
    "tensor 2": (2, TENSOR),
    "tensor 4": (4, {"tensor_parallel_degree": 4}),
    "stage1": (2, STAGE1),
    "split_param": (2, OVERLAP),
    "stage2": (2, {"sharding": "stage2"}),
    "tensor x split_param": (4, TENSOR | OVERLAP),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensor2")
    on_ranks(2, job.train, folder, **TENSOR | RUN | SAVING)
    return folder / "checkpoint-2"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.exhaustive(cases="tensor 4|tensor x split_param")
def test_goes_on_as_if_uninterrupted(layout, checkpoint, tmp_path):
    count, flags = LAYOUTS[layout]
    results = on_ranks(count, job.train, tmp_path, resume=checkpoint, **flags | RUN)
    assert_equals_one_process(results, one_process(**RUN), flags | RUN, resumed_at=2)


@pytest.mark.parametrize("options", ["", "skip_save_model_weight"])
def test_master_weights_and_the_trainers_own_shuffle_come_to_one_process(options, tmp_path):
    run = RUN | SAVING | {"shuffled": True, "bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True}
    full = on_ranks(2, job.train, tmp_path, **TENSOR | run, unified_checkpoint_config=options)[0]
    for folder, step in [(tmp_path, 2), (tmp_path / "2", 4)]:
        (alone,) = on_ranks(1, job.train, tmp_path / str(step), resume=folder / f"checkpoint-{step}", **run)
        assert alone.losses == pytest.approx(full.losses[step // 2 :], abs=1e-3)


def test_the_stock_trainer_cannot(checkpoint, tmp_path):
    with pytest.raises(RankError, match="should in state dict"):
        on_ranks(1, job.train, tmp_path, "stock", resume=checkpoint, **RUN)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (TENSOR | {"asp_pattern": "1:4"}, "asp_pattern 2:4, not 1:4"),
        (TENSOR | {"unified_checkpoint": False}, "resume with unified_checkpoint true"),
        (OVERLAP | {"fp16_opt_level": "O2"}, "has no master weights"),
        ({"sharding": "stage3"}, "Stage 3 cannot resume"),
    ],
)
def test_rejected(flags, message, checkpoint, tmp_path):
    for rejection in on_ranks(2, job.rejection, job.train, tmp_path, resume=checkpoint, **flags | RUN):
        assert message in rejection


def test_only_a_unified_checkpoint_changes_layout(tmp_path):
    on_ranks(2, job.train, tmp_path, **TENSOR | SAVING, unified_checkpoint=False)
    assert "another parallel layout" in on_ranks(1, job.rejection, job.train, tmp_path, resume=True)[0]


def train_with_one_bucket(*args, **kwargs):
    job.small_shards = contextlib.ExitStack
    return job.train(*args, **kwargs)


def test_a_slice_as_long_as_its_weight_is_not_taken_for_all_of_it(tmp_path):
    flags = TENSOR | OVERLAP | SAVING | {"fp16_opt_level": "O2"}
    full = on_ranks(4, train_with_one_bucket, tmp_path, **flags)
    # The rest of this rank's slice is padding, and it is the weight's size in all.
    assert full[2].parts["llama.layers.1.self_attn.q_proj.weight"] == (128, 48 * 24 - 128)
    again = on_ranks(4, train_with_one_bucket, tmp_path / "again", resume=tmp_path / "checkpoint-2", **flags)
    assert_close(again[0].weights, full[0].weights, tolerance=0)
