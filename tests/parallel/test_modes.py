"""Each parallel mode against one process, in fp32, on the same global batches."""

import functools

import pytest

from tests.parallel import job
from tests.parallel.checks import (
    FUSED,
    OVERLAP,
    PIPELINE,
    STAGE1,
    TENSOR,
    assert_close,
    assert_equals_one_process,
    assert_same_cost_of_pruning,
    assert_sparse_from,
    one_process,
    run_each,
    saved_weights,
    split_param,
    stage1,
)
from tests.ranks import on_ranks
from tests.support import assert_trained_sparse

MODES = {
    "data": (2, {}),
    "tensor": (2, TENSOR),
    "tensor, fused": (2, TENSOR | FUSED),
    "tensor, sequence": (2, TENSOR | {"sequence_parallel": True}),
    "pipeline": (2, PIPELINE),
    "stage1": (2, STAGE1),
    "stage1, broadcast overlap": (2, stage1("enable_stage1_broadcast_overlap")),
    "split_param": (2, split_param()),
    "split_param, overlap": (2, OVERLAP),
    "stage2": (2, {"sharding": "stage2"}),
    "stage3": (2, {"sharding": "stage3", "unified_checkpoint": False}),
    "tensor x split_param": (4, TENSOR | OVERLAP),
    "tensor x pipeline": (4, TENSOR | PIPELINE),
}
FOUR_STAGES = {"pipeline_parallel_degree": 4, "gradient_accumulation_steps": 4}
VARIANTS = {
    "data, recompute": (2, {"recompute": True, "gradient_accumulation_steps": 2}),
    "tensor, Qwen2": (2, TENSOR | {"config": {"family": "Qwen2", "num_key_value_heads": 2}}),
    "tensor, transposable": (2, TENSOR | {"asp_mask_algo": "mask_2d_best"}),
    "pipeline, recompute": (2, PIPELINE | {"recompute": True}),
    "pipeline, tied": (2, PIPELINE | {"config": {"tie_word_embeddings": True}}),
    "pipeline, four stages": (4, FOUR_STAGES | {"config": {"num_hidden_layers": 4}}),
    "pipeline, interleaved": (4, FOUR_STAGES | {"config": {"num_hidden_layers": 8, "virtual_pp_degree": 2}}),
    "stage1, reduce overlap": (2, stage1("enable_stage1_overlap")),
    "stage1, fusion": (2, stage1("enable_stage1_tensor_fusion")),
    "stage1, fusion and overlap": (2, stage1("enable_stage1_tensor_fusion enable_stage1_overlap")),
    "split_param, both overlaps": (2, split_param("enable_stage1_overlap,enable_stage1_allgather_overlap")),
    "split_param, released grads": (2, split_param("enable_release_grads")),
    "stage2, overlap": (2, {"sharding": "stage2", "sharding_parallel_config": "enable_stage2_overlap"}),
    "data x split_param": (4, OVERLAP | {"sharding_parallel_degree": 2}),
    "tensor x stage1": (4, TENSOR | STAGE1),
    "tensor x stage2": (4, TENSOR | {"sharding": "stage2"}),
    "pipeline x split_param": (
        4,
        PIPELINE | OVERLAP | {"pipeline_parallel_config": "enable_sharding_comm_overlap"},
    ),
}


def reference_for(flags, **more):
    return one_process(**{name: flags[name] for name in ("config", "asp_mask_algo") if name in flags}, **more)


def test_the_reference_is_sparse_and_learns():
    start = job.initial_weights("Llama", job.SIZES)
    assert_trained_sparse(one_process().weights, start)


QUICK = ("data", "tensor", "pipeline", "split_param, overlap", "stage3")
SAVING = {"save_strategy": "steps", "save_steps": 4, "evaluation_strategy": "steps", "eval_steps": 2}
LATER = {"entry": "callback", "asp_start_step": 3, "max_steps": 6}


def resumed_steps(mode):
    """The checkpoint of step 2 is dense, and that of step 4 sparse."""
    return (2, 4) if mode in QUICK[1:] else (4,)


def tiered(modes):
    return [pytest.param(mode, marks=[] if mode in QUICK else [pytest.mark.slow]) for mode in modes]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """All runs of a mode share one launch. Returns their folder, and each run's results."""

    @functools.cache
    def run(mode):
        (count, flags), folder = (MODES | VARIANTS)[mode], tmp_path_factory.mktemp("mode")
        runs = [flags | SAVING]
        if mode in MODES:
            runs.append(flags | LATER | {"save_strategy": "steps", "save_steps": 2})
            runs += [flags | LATER | {"resume": folder / f"1/checkpoint-{at}"} for at in resumed_steps(mode)]
        return folder, run_each(count, folder, runs)

    return run


@pytest.mark.parametrize("mode", tiered(MODES | VARIANTS))
@pytest.mark.exhaustive(cases=".*four stages|.*Qwen2|.*recompute|tensor x stage.|data x .*")
def test_pruned_at_the_start_by_flags(mode, launch):
    flags, (folder, (results, *_)) = (MODES | VARIANTS)[mode][1], launch(mode)
    reference = reference_for(flags)
    assert_equals_one_process(results, reference, flags)
    assert_sparse_from(0, results)
    assert_same_cost_of_pruning(results, reference)
    saved = saved_weights(folder / "0/checkpoint-4")
    assert saved.keys() == reference.weights.keys()
    assert any("fused" in name or "qkv" in name for name in saved) == ("fused" in mode)
    assert_close(saved, reference.weights)
    assert {entry["asp_density"] for rank in results for entry in rank.logs if "loss" in entry} == {0.5}
    if not mode.startswith("data"):
        assert sum(result.mask_bytes for result in results) <= reference.mask_bytes


@pytest.mark.parametrize("mode", tiered(MODES))
def test_pruned_later_by_the_callback_and_resumed(mode, launch):
    flags, (_, results, *resumes) = MODES[mode][1], launch(mode)[1]
    reference = reference_for(flags, asp_start_step=3, max_steps=6)
    assert_equals_one_process(results, reference, flags)
    assert_sparse_from(3, results, range(6))
    assert_same_cost_of_pruning(results, reference)
    for step, resumed in zip(resumed_steps(mode), resumes, strict=True):
        assert_sparse_from(3, resumed, range(step, 6))
        for again, first in zip(resumed, results, strict=True):
            assert again.losses == first.losses[step // 2 :]
            assert_close(again.weights, first.weights, tolerance=0)


@pytest.mark.slow
def test_density_is_logged_when_the_first_of_eight_ranks_holds_no_pruned_weight(tmp_path):
    flags = OVERLAP | {"max_steps": 2, "config": {"vocab_size": 512}}
    for densities in on_ranks(8, densities_on_eight_ranks, tmp_path, flags, timeout=400):
        assert densities == [0.5]


def densities_on_eight_ranks(folder, flags):
    job.BATCH = 8
    trainer, logs, _ = job.make_trainer(folder, "flags", flags.pop("config"), [], flags)
    trainer.train()
    return logs.of("asp_density")
