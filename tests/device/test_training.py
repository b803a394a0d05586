"""The same runs as on a CPU, with the same results."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddlenlp.trainer import TrainerCallback

from paddlenlp_asp import ASPCallback
from paddlenlp_asp.pruning import mask_state
from paddlenlp_asp.runtime.patching import replaced, wrap
from tests.device.costs import MASTER_GRAD
from tests.device.meter import Meter
from tests.device.ranks import on_devices
from tests.parallel import auto_job, job
from tests.parallel.checks import (
    OVERLAP,
    PIPELINE,
    STAGE1,
    TENSOR,
    assert_close,
    assert_equals_one_process,
    assert_sparse_from,
    one_process,
    saved_weights,
)
from tests.parallel.test_recipes import RECIPES
from tests.ranks import on_ranks
from tests.support import assert_same, assert_trained_sparse, bert, is_2_4, linears, trainer_for, weights

pytestmark = pytest.mark.device
SAVING = {"save_strategy": "steps", "save_steps": 2, "evaluation_strategy": "steps", "eval_steps": 2}
MODES = {
    "one device": (1, {}),
    "data, recompute": (2, {"recompute": True}),
    "tensor": (2, TENSOR),
    "pipeline": (2, PIPELINE),
    "stage2": (2, {"sharding": "stage2"}),
    "stage3": (2, {"sharding": "stage3", "unified_checkpoint": False}),
}


def run_and_resume(count, folder, flags):
    runs = [flags | SAVING, flags | {"resume": folder / "0/checkpoint-2"}]
    first, resumed = zip(*on_devices(count, job.run_each, job.train, folder, runs), strict=True)
    for again, result in zip(resumed, first, strict=True):
        assert again.losses == result.losses[1:]
        assert_same(again.weights, result.weights)
        # In bf16 a merged adapter can cancel a kept weight, which is then -0.0.
        assert all(is_2_4((w != 0) | np.signbit(w)) for w in linears(result.weights).values())
    return first


def evaluation_losses(result):
    return [entry["eval_loss"] for entry in result.logs if "eval_loss" in entry]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.exhaustive(cases="data, recompute|stage2")
def test_trains_evaluates_and_resumes_as_a_cpu_does(mode, tmp_path):
    count, flags = MODES[mode]
    results, reference = run_and_resume(count, tmp_path, flags), one_process(**SAVING)
    assert_equals_one_process(results, reference, flags)
    assert_sparse_from(0, results)
    assert evaluation_losses(results[-1]) == pytest.approx(evaluation_losses(reference), abs=1e-5)
    assert_close(saved_weights(tmp_path / "0/checkpoint-4"), reference.weights)


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_method_and_recipe_gives_what_a_cpu_does(recipe, tmp_path):
    (result,), reference = run_and_resume(1, tmp_path, RECIPES[recipe]), one_process(**RECIPES[recipe])
    if recipe == "reconstruct":
        # It amplifies differences in rounding.
        assert result.losses == pytest.approx(reference.losses, abs=0.01)
    else:
        assert_equals_one_process([result], reference, {})


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "mode", [TENSOR, OVERLAP | {"unified_checkpoint_config": "async_save"}], ids=["tensor", "split_param"]
)
@pytest.mark.exhaustive(cases=".*-(wanda|sparsegpt)|tensor-(retrain|lora)|split_param-(sr_ste|reconstruct)")
def test_each_method_and_recipe_on_two_devices_in_bf16(mode, recipe, tmp_path):
    if recipe == "lora" and "sharding" in mode:
        mode = STAGE1  # split_param takes no frozen weights.
    results = run_and_resume(2, tmp_path, mode | MASTER_GRAD | RECIPES[recipe])
    reference = one_process(**RECIPES[recipe])
    for result in results:
        assert result.dtypes == {"paddle.bfloat16"}
        # reconstruct amplifies differences in rounding.
        assert result.losses == pytest.approx(reference.losses, abs=0.05 if recipe == "reconstruct" else 0.03)


def test_semi_auto_parallel_on_one_device(tmp_path):
    (result,) = on_devices(1, auto_job.train, tmp_path, **SAVING)
    auto_job.assert_blocks_close(result.blocks, one_process().weights)


def finetune_bert(folder, resume=None, **flags):
    model = bert()
    start = weights(model)
    trainer = trainer_for(model, folder, [ASPCallback], **SAVING | flags)
    trainer.train(resume)
    return start, weights(model), trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("half", [{}, {"fp16": True, "fp16_opt_level": "O2", "scale_loss": 64}], ids=str)
def test_bert_with_dropout_resumes_exactly(half, tmp_path):
    ((start, end, loss),) = on_devices(1, finetune_bert, tmp_path, **half)
    start = {name: np.float32(np.float16(w)) if half else w for name, w in start.items()}
    # In half precision, a few weights round back to where they began.
    assert_trained_sparse(end, start, moved=0.95 if half else 1.0)
    ((_, again, same_loss),) = on_devices(1, finetune_bert, tmp_path, tmp_path / "checkpoint-2", **half)
    assert_same(again, end)
    assert same_loss == loss


def test_a_cpus_checkpoint_resumes_on_a_machine_with_eight_devices(tmp_path):
    on_ranks(1, job.train, tmp_path, **SAVING)
    resume = {"resume": tmp_path / "checkpoint-2"}
    resumed = on_devices(1, job.train, tmp_path / "again", **resume)
    assert_equals_one_process(resumed, one_process(), {}, resumed_at=2)
    with pytest.raises(AssertionError, match="equal to the custom device count"):
        on_devices(1, job.train, tmp_path / "stock", "stock", **resume)


def next_random_numbers(folder, saved_devices):
    """What this rank draws after a checkpoint, and again after loading it as if saved with fewer devices."""
    trainer = job.make_trainer(folder, "flags", None, [], SAVING | {"max_steps": 2})[0]
    paddle.seed(trainer.args.process_index)
    trainer.train()
    expected, path = paddle.rand([4]).tolist(), str(folder / "checkpoint-2/rng_state_2.pth")
    if trainer.args.process_index == 0:
        states = paddle.load(path, return_numpy=True)
        paddle.save([state | {"cuda": state["cuda"][:saved_devices]} for state in states], path)
    trainer._load_rng_state(str(folder / "checkpoint-2"))
    return expected, paddle.rand([4]).tolist()


@pytest.mark.parametrize("saved_devices", [2, 8])
def test_each_rank_gets_its_own_random_state_back(saved_devices, tmp_path):
    first, second = on_devices(2, next_random_numbers, tmp_path, saved_devices)
    assert first[0] == first[1] != second[0] == second[1]


def test_tensor_parallel_cpu_ranks_resume_on_machines_with_eight_devices(tmp_path):
    on_ranks(2, job.train, tmp_path, **TENSOR | SAVING)
    results = on_devices(2, job.train, tmp_path / "again", resume=tmp_path / "checkpoint-2", **TENSOR)
    assert_equals_one_process(results, one_process(), TENSOR, resumed_at=2)


class WritesOnlyOnTheDevice(TrainerCallback):
    """A write through a view of pinned memory is lost. That needs CUDA, so this checks that none is tried."""

    def on_init_end(self, *_, **__):
        def on_the_device(write, tensor, *args):
            assert tensor.place.is_custom_place()
            return write(tensor, *args)

        for name in ("overwrite", "zero_pruned", "mark_kept_zeros"):
            wrap(mask_state, name, on_the_device)

    def on_save(self, *_, optimizer, **__):
        self.notes = {master.place.is_cpu_place() for master in optimizer._master_weights.values()}


@pytest.mark.parametrize("method", ["magnitude", "sparsegpt"])
def test_pruning_reaches_offloaded_master_weights(method, tmp_path):
    flags = MASTER_GRAD | SAVING | {"asp_start_step": 1, "asp_method": method}
    (plain,) = on_devices(1, job.train, tmp_path / "plain", **flags)
    (result,) = on_devices(
        1, job.train, tmp_path, offload_optim=True, callbacks=[WritesOnlyOnTheDevice], **flags
    )
    assert_same(result.masters, plain.masters)
    assert_same(result.weights, plain.weights)
    assert result.notes == [{True}]


def taught_within(capacity, folder, **flags):
    """Train with a teacher on a device that seems to be of this size. Returns the run and its memory."""
    meter = Meter()
    properties = SimpleNamespace(total_memory=capacity)
    with replaced(paddle.device, "get_device_properties", lambda _: properties):
        result = job.train(folder, callbacks=[lambda: meter], **RECIPES["sparsegpt"] | SAVING | flags)
    return result, meter.costs["step"][-1].peak


@pytest.mark.parametrize(("count", "kept"), [(1, 0), (2, 0.5)])
def test_a_large_teacher_is_shared_or_waits_on_the_host(count, kept, tmp_path):
    size = 4 * sum(weight.size for weight in job.initial_weights("Llama", job.SIZES).values())
    small = on_devices(count, taught_within, 100 * size, tmp_path / "small")
    large = on_devices(count, taught_within, 6 * size, tmp_path / "large")
    resumed = on_devices(count, taught_within, 6 * size, tmp_path, resume=tmp_path / "large/checkpoint-2")
    for (first, peak), (second, lower_peak), (third, _) in zip(small, large, resumed, strict=True):
        assert first.losses == second.losses and third.losses == first.losses[1:]
        assert peak - lower_peak == pytest.approx((1 - kept) * size, abs=0.15 * size)
