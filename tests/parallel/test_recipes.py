"""Calibration, SR-STE, distillation, retraining and LoRA in the parallel modes, against one process."""

import numpy as np
import pytest

from paddlenlp_asp import prune_model
from tests.parallel import auto_job, job
from tests.parallel.checks import (
    OVERLAP,
    PIPELINE,
    STAGE1,
    TENSOR,
    assert_close,
    assert_equals_one_process,
    assert_same_cost_of_pruning,
    one_process,
    run_each,
    saved_weights,
    shards_for,
)
from tests.ranks import on_ranks
from tests.support import assert_same, assert_trained_sparse, is_2_4, linears

pytestmark = pytest.mark.slow
LATER = {"asp_start_step": 1, "asp_calibration_samples": 16}
SR_STE = {"asp_recipe": "sr_ste", "asp_decay": 50, "evaluation_strategy": "steps", "eval_steps": 2}
RECIPES = {
    "wanda": LATER | {"asp_method": "wanda"},
    "sparsegpt": LATER | {"asp_method": "sparsegpt", "asp_distill": True},
    "reconstruct": LATER | {"asp_method": "reconstruct"},
    "sr_ste": SR_STE,
    "lora": {"adapters": True},
    "lora, calibrated": LATER | {"adapters": True, "asp_method": "sparsegpt", "asp_distill": True},
    "retrain": {"asp_recipe": "retrain", "asp_retrain_length": 1, "max_steps": 2}
    | {"asp_method": "wanda", "asp_calibration_samples": 16},
}
MODES = {
    "data": (2, {}, RECIPES),
    "tensor": (2, TENSOR, RECIPES),
    "tensor, sequence": (
        2,
        TENSOR | {"sequence_parallel": True},
        ["sparsegpt", "reconstruct", "sr_ste", "lora"],
    ),
    "pipeline": (2, PIPELINE | {"recompute": True}, RECIPES),
    "pipeline x tensor": (4, PIPELINE | TENSOR, ["sparsegpt", "reconstruct", "lora"]),
    "pipeline x stage1": (
        4,
        PIPELINE | STAGE1 | {"gradient_accumulation_steps": 1},
        ["sparsegpt", "retrain"],
    ),
    "stage1": (2, STAGE1, ["sparsegpt", "sr_ste", "lora", "retrain"]),
    "stage2": (2, {"sharding": "stage2"}, ["sparsegpt", "sr_ste", "retrain"]),
    "stage3": (
        2,
        {"sharding": "stage3", "unified_checkpoint": False},
        ["sparsegpt", "reconstruct", "sr_ste"],
    ),
    "tensor x split_param": (4, TENSOR | OVERLAP, ["sparsegpt", "reconstruct", "sr_ste", "lora"]),
    "split_param": (2, OVERLAP, ["lora"]),
}
SAVING = {"save_strategy": "steps", "save_steps": 2}


def logged(result, key):
    return [entry[key] for entry in result.logs if key in entry]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.exhaustive(cases="x split_param|x tensor|stage[12]|tensor, sequence")
def test_equals_one_process_and_resumes_exactly(mode, tmp_path):
    count, flags, names = MODES[mode]
    runs = [RECIPES[name] | flags | SAVING for name in names]
    resuming = [at for at, name in enumerate(names) if name in ("sparsegpt", "sr_ste", "retrain")]
    runs += [runs[at] | {"resume": tmp_path / f"{at}/checkpoint-2"} for at in resuming]
    outcomes = run_each(count, tmp_path, runs)
    for name, results in zip(names, outcomes, strict=False):
        reference = one_process(**RECIPES[name])
        assert all(is_2_4(weight) for rank in results for weight in linears(rank.weights).values()), name
        if name == "reconstruct":
            assert_near_and_agreed(results, reference, flags)
        else:
            assert_equals_one_process(results, reference, flags)
            assert_same_cost_of_pruning(results, reference)
        if name == "lora":
            base = saved_weights(tmp_path / str(list(names).index(name)) / "pruned_base")
            assert_trained_sparse(base, start := job.initial_weights("Llama", job.SIZES), moved=0)
            assert all(np.array_equal(base[key], w * (base[key] != 0)) for key, w in start.items())
        if name in ("sparsegpt", "retrain"):
            for key in ("asp_task_loss", "asp_teacher_loss"):
                assert logged(results[0], key) == pytest.approx(logged(reference, key), abs=1e-4) != []
        if name == "sr_ste":
            flips = logged(reference, "asp_flip_rate")
            assert min(flips) > 0
            for result in results:
                np.testing.assert_allclose(logged(result, "asp_flip_rate"), flips, atol=1e-4)
                np.testing.assert_allclose(
                    logged(result, "eval_loss"), logged(reference, "eval_loss"), atol=1e-4
                )
    for at, resumed in zip(resuming, outcomes[len(names) :], strict=True):
        for again, first in zip(resumed, outcomes[at], strict=True):
            assert again.losses == first.losses[1:]
            assert_close(again.weights, first.weights, tolerance=0)


def assert_near_and_agreed(results, reference, flags):
    """An iteration amplifies the rounding that differs between layouts. Replicas must agree all the same."""
    for result in results:
        expected = shards_for(result, reference.weights, flags)
        assert (
            np.mean(
                [((w != 0) == (expected[name] != 0)).mean() for name, w in linears(result.weights).items()]
            )
            > 0.98
        )
        np.testing.assert_allclose(result.losses, reference.losses, atol=0.02)
        expected = logged(reference, "asp_pruned_loss")
        assert logged(result, "asp_pruned_loss") == pytest.approx(expected, rel=0.01) != []
        for other in results:
            if other.tensor_rank == result.tensor_rank and other.weights.keys() == result.weights.keys():
                assert_same(result.weights, other.weights)


@pytest.mark.parametrize("flags", [{"sharding": "stage2"}, OVERLAP])
@pytest.mark.exhaustive(cases="flags0")
def test_master_weights_follow_in_half_precision(flags, tmp_path):
    half = flags | {"bf16": True, "fp16_opt_level": "O2"}
    runs = [half | RECIPES[name] for name in ("sparsegpt", "reconstruct", "sr_ste")]
    for run, results in zip(runs, run_each(2, tmp_path, runs), strict=True):
        reference = one_process(**{name: value for name, value in run.items() if name not in half})
        assert results[0].dtypes == {"paddle.bfloat16"}
        assert_same(results[0].weights, results[1].weights)
        for name, weight in linears(results[0].weights).items():
            assert is_2_4(weight)
            if run.get("asp_method") == "reconstruct" and name.endswith(("v_proj.weight", "o_proj.weight")):
                # Other rounding leads to another rotation.
                continue
            # A master that had missed the new values would bring the old ones back.
            assert np.median(abs(weight - reference.weights[name])[weight != 0]) < 0.01, (run, name)


@pytest.mark.parametrize("flags", [TENSOR, STAGE1])
def test_sr_ste_under_semi_auto_parallel(flags, tmp_path):
    recipe = {"asp_recipe": "sr_ste", "asp_decay": 50}
    for result in on_ranks(2, auto_job.train, tmp_path, **flags | recipe):
        auto_job.assert_blocks_close(result.blocks, one_process(**SR_STE).weights)


def test_an_interleaved_pipeline_calibrates_and_distils(tmp_path):
    config = {"num_hidden_layers": 8, "tie_word_embeddings": True}
    flags = {"pipeline_parallel_degree": 4, "gradient_accumulation_steps": 4}
    flags["config"] = config | {"virtual_pp_degree": 2}
    results = on_ranks(4, job.train, tmp_path, **flags | RECIPES["sparsegpt"])
    assert_equals_one_process(results, one_process(config=config, **RECIPES["sparsegpt"]), flags)


@pytest.mark.parametrize("flags", [TENSOR, STAGE1, {"sharding": "stage3"}])
@pytest.mark.exhaustive(cases="flags2")
def test_semi_auto_parallel_calibrates_distils_and_resumes(flags, tmp_path):
    names = ["sparsegpt", "retrain", "reconstruct"]
    runs = [RECIPES[name] | flags | SAVING for name in names]
    runs.append(runs[0] | {"resume": tmp_path / "0/checkpoint-2"})
    *exact, near, resumed = run_each(2, tmp_path, runs, auto_job.train)
    for name, results in zip(names, exact, strict=False):
        reference = one_process(**RECIPES[name])
        assert_same_cost_of_pruning(results, reference)
        for result in results:
            auto_job.assert_blocks_close(result.blocks, reference.weights)
            for key in ("asp_task_loss", "asp_teacher_loss"):
                assert logged(result, key) == pytest.approx(logged(reference, key), abs=1e-4) != []
    expected = logged(one_process(**RECIPES["reconstruct"]), "asp_pruned_loss")
    assert logged(near[0], "asp_pruned_loss") == pytest.approx(expected, rel=0.01) != []
    assert resumed[0].losses == exact[0][0].losses[1:]


def prune_on_own_data(folder):
    args = job.arguments(folder)
    model = job.build(args)
    prune_model(
        model,
        method="sparsegpt",
        calibration=np.random.default_rng(args.process_index).integers(1, 32, (8, 8)),
    )
    return {name: job.values(weight) for name, weight in model.state_dict().items()}


def test_replicas_that_calibrate_on_their_own_data_agree(tmp_path):
    first, second = on_ranks(2, prune_on_own_data, tmp_path)
    assert_same(first, second)
    assert all(map(is_2_4, linears(first).values()))


def losses_under_an_adapter(folder, **flags):
    flags |= RECIPES["lora, calibrated"] | {"asp_distill": False}
    trainer, logs, _ = job.make_trainer(folder, "flags", None, [], flags)
    trainer.train()
    return logs.of("loss")


def test_an_adapters_base_is_calibrated_in_half_precision(tmp_path):
    (half,) = on_ranks(1, losses_under_an_adapter, tmp_path / "half", bf16=True, fp16_opt_level="O2")
    assert half == pytest.approx(on_ranks(1, losses_under_an_adapter, tmp_path / "full")[0], abs=0.05)
