"""Overlap at its worst: several buckets, slices that cut a group, gathers that land only at wait()."""

import numpy as np
import pytest
from paddlenlp.trainer import TrainerCallback

from paddlenlp_asp import create_mask
from paddlenlp_asp.runtime.tensors import overwrite
from tests.parallel import job
from tests.parallel.checks import (
    OVERLAP,
    TENSOR,
    assert_close,
    assert_equals_one_process,
    one_process,
    saved_weights,
    stage1,
)
from tests.ranks import on_ranks
from tests.support import linears

pytestmark = pytest.mark.slow
OVERLAPS = {"all-gather": OVERLAP, "broadcast": stage1("enable_stage1_broadcast_overlap")}
SAVING = {"save_strategy": "steps", "save_steps": 4}


@pytest.mark.parametrize("flags", [*OVERLAPS.values(), TENSOR, {"sharding": "stage3"}], ids=str)
def test_masking_adds_no_collective_and_leaves_gathers_in_flight(flags, tmp_path):
    sparse, dense = (on_ranks(2, job.train, tmp_path, asp=asp, **flags)[1] for asp in (True, False))
    # Each of the two log lines adds up asp_density.
    assert sparse.collectives - 2 == dense.collectives > 0
    assert sparse.pending == dense.pending
    assert all(sparse.pending[1:]) or flags not in OVERLAPS.values()


def test_these_tests_have_several_buckets_and_cut_groups(tmp_path):
    second = on_ranks(2, job.train, tmp_path, **OVERLAP)[1]
    cuts = [begin % (4 * second.weights[name].shape[1]) for name, (begin, _) in second.parts.items() if begin]
    assert len(cuts) > 2
    assert any(cuts)


class MaskAfterTheStep(TrainerCallback):
    """The obvious way, which is wrong."""

    def on_train_begin(self, *_, model, **__):
        self.masks = [(w, create_mask(w).astype(w.dtype)) for w in linears(model.state_dict()).values()]
        self.on_optimizer_end()

    def on_optimizer_end(self, *_, **__):
        for weight, mask in self.masks:
            overwrite(weight, weight * mask)


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_masking_after_the_step_trains_dense_at_forward_time(overlap, tmp_path):
    result = on_ranks(2, job.train, tmp_path, "stock", callbacks=[MaskAfterTheStep], **OVERLAPS[overlap])[0]
    assert result.sparse_at_forward[0] == {True}
    assert False in result.sparse_at_forward[1]


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_stock_saves_stale_weights_and_asp_trainer_does_not_even_dense(overlap, tmp_path):
    flags, reference = OVERLAPS[overlap], one_process(asp=False)
    on_ranks(2, job.train, tmp_path / "stock", "stock", **flags | SAVING)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_close(saved_weights(tmp_path / "stock/checkpoint-4"), reference.weights)
    on_ranks(2, job.train, tmp_path, asp=False, **flags | SAVING)
    assert_close(saved_weights(tmp_path / "checkpoint-4"), reference.weights)
    assert_equals_one_process(on_ranks(2, job.train, tmp_path, asp=False, **flags), reference, flags)


@pytest.mark.parametrize("flags", [OVERLAP, {"sharding": "stage3", "unified_checkpoint": False}], ids=str)
def test_the_best_model_is_what_every_rank_ends_with(flags, tmp_path):
    worst = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    each = {"save_strategy": "steps", "evaluation_strategy": "steps", "save_steps": 2, "eval_steps": 2}
    results = on_ranks(2, job.train, tmp_path, **flags | worst | each | {"max_steps": 5})
    first, last = (saved_weights(tmp_path / f"checkpoint-{step}") for step in (2, 4))
    assert not np.array_equal(first["lm_head.weight"], last["lm_head.weight"])
    for result in results:
        assert_close(result.weights, first, tolerance=0)
