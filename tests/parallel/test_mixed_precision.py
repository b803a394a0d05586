"""Half storage with fp32 compute, under Paddle's own master weights, master gradients and scaler."""

import functools
import itertools

import numpy as np
import paddle
import pytest
from paddle import distributed
from paddlenlp.trainer import TrainerCallback
from safetensors.numpy import load_file

from paddlenlp_asp import enable_cpu_parallel, prune_model
from paddlenlp_asp.masks.arrays import widen
from paddlenlp_asp.pruning.mask_state import mask_of
from paddlenlp_asp.runtime.tensors import flat_view, overwrite
from tests.parallel import job
from tests.parallel.checks import (
    OVERLAP,
    TENSOR,
    assert_close,
    assert_sparse_from,
    one_process,
    run_each,
    shards_for,
)
from tests.ranks import on_ranks
from tests.support import Tokens, is_2_4, linears, llama, weights

pytestmark = pytest.mark.slow
MODES = {"one process": (1, {}), "data": (2, {}), "tensor": (2, TENSOR), "split_param": (2, OVERLAP)}
SAVING = {"save_strategy": "steps", "save_steps": 2}


def amp(dtype, level="O2", master_grad=True):
    half = {"bf16": False, dtype: True}
    return half | {"fp16_opt_level": level, "amp_master_grad": master_grad, "scale_loss": 1024}


CASES = [
    case
    for case in itertools.product(MODES, ("bf16", "fp16"), ("O1", "O2"), (True, False))
    # split_param insists on master gradients.
    if (case[0] != "split_param" or case[3]) and (case[0] != "data" or case[1:3] == ("fp16", "O2"))
]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """The cases of a mode share one launch. Returns each case's folder and results."""

    @functools.cache
    def run(mode):
        (count, flags), folder = MODES[mode], tmp_path_factory.mktemp("precision")
        cases = [case[1:] for case in CASES if case[0] == mode]
        outcomes = run_each(count, folder, [flags | amp(*case) | SAVING for case in cases])
        return {case: (folder / str(at), outcomes[at]) for at, case in enumerate(cases)}

    return run


@pytest.mark.parametrize(("mode", "dtype", "level", "master_grad"), CASES)
def test_weights_and_masters_keep_the_pattern(mode, dtype, level, master_grad, launch):
    flags, (folder, results) = MODES[mode][1], launch(mode)[dtype, level, master_grad]
    (alone,) = launch("one process")[dtype, level, True][1]
    assert_sparse_from(0, results)
    start = job.initial_weights("Llama", job.SIZES)
    for result in results:
        assert result.losses == pytest.approx(one_process().losses, abs=0.02 if level == "O2" else 1e-5)
        assert result.losses == pytest.approx(alone.losses, abs=1e-3)
        assert (result.dtypes == {"paddle.float32"}) == (level == "O1") == (not result.masters)
        for name, weight in linears(result.weights).items():
            moved = abs(weight - shards_for(result, start, flags)[name])[weight != 0] > 1e-3
            assert moved.mean() > 0.3, name
            begin, size = result.parts[name]
            if name in result.masters:
                kept = result.masters[name].ravel()[:size] != 0
                np.testing.assert_array_equal(kept, weight.ravel()[begin : begin + size] != 0)
    files = [*(folder / "checkpoint-4").glob("m*.safetensors")]
    assert any("master" in file.name for file in files) == (level == "O2")
    for file in files:
        assert all(is_2_4(widen(w)) for name, w in load_file(file).items() if "_proj" in name), file.name


class KeptWeightsUnderflow(TrainerCallback):
    """At step 2, every kept weight is too small for fp16, and positive."""

    def on_step_end(self, args, state, control, model, **_):
        for weight in model.parameters() if state.global_step == 2 else ():
            if mask := mask_of(weight):
                layout = weight.asp_layout()
                layout.finish_gathers()
                overwrite(flat_view(weight), paddle.zeros(weight.shape))
                with layout.writing(weight, mask.shard, mask.keep) as copies:
                    for master, keep in copies[1:]:
                        overwrite(master, keep.astype("float32") * 1e-9)


@pytest.mark.parametrize(
    ("mode", "options"),
    [("one process", ""), ("tensor", ""), ("split_param", ""), ("split_param", "skip_save_model_weight")],
)
def test_a_resume_keeps_weights_that_rounded_to_zero(mode, options, tmp_path):
    count, flags = MODES[mode]
    run = flags | amp("fp16") | SAVING | {"unified_checkpoint_config": options}
    runs = [run | {"callbacks": [KeptWeightsUnderflow]}, run | {"resume": tmp_path / "0/checkpoint-2"}]
    full, resumed = run_each(count, tmp_path, runs)
    for first, again in zip(full, resumed, strict=True):
        assert again.masks.keys() == first.masks.keys()
        assert_close(again.masks, first.masks, tolerance=0)
        assert_close(again.weights, first.weights, tolerance=0)


class OverflowOnTheLastRank(TrainerCallback):
    def __init__(self):
        self.notes = []

    def on_optimizer_begin(self, args, state, control, model, **_):
        weight = model.llama.layers[0].mlp.up_proj.weight
        gradient = weight.main_grad if hasattr(weight, "main_grad") else weight.grad
        if state.global_step == 1 and distributed.get_rank() == args.world_size - 1:
            overwrite(flat_view(gradient, 0, 1), paddle.full([1], np.inf))

    def on_optimizer_end(self, args, state, control, model, scaler, **_):
        if reference := getattr(model.lm_head.weight, "asp_layout", None):
            reference().finish_gathers()
        weights = np.concatenate([job.values(weight).ravel() for weight in model.parameters()])
        self.notes.append((float(scaler._scale), weights))


@pytest.mark.parametrize(
    ("mode", "master_grad"),
    [*((mode, True) for mode in MODES), ("one process", False), ("tensor", False)],
)
def test_an_overflow_on_one_rank_makes_all_skip_the_step(mode, master_grad, tmp_path):
    count, flags = MODES[mode]
    run = flags | amp("fp16", master_grad=master_grad)
    results = on_ranks(count, job.train, tmp_path, callbacks=[OverflowOnTheLastRank], **run)
    assert_sparse_from(0, results)
    for result in results:
        scales, (first, second, third, _) = zip(*result.notes[0], strict=True)
        assert scales == (1024, 512, 512, 512)
        assert first.tobytes() == second.tobytes() != third.tobytes()
        np.testing.assert_array_equal(third != 0, first != 0)


def test_the_stock_trainer_steps_through_an_overflow_of_master_gradients(tmp_path):
    (result,) = on_ranks(
        1, job.train, tmp_path, "stock", callbacks=[OverflowOnTheLastRank], max_steps=2, **amp("fp16")
    )
    assert np.isnan(result.notes[0][1][1]).any()


def accumulate(folder, dtype):
    """A large gradient, then many that half precision could not add to it."""
    trainer, _, _ = job.make_trainer(folder, "flags", None, [], amp(dtype) | {"max_steps": 1})
    trainer.train()
    model, ids = trainer.model, paddle.to_tensor(Tokens(2).ids)
    weight, halves = model.lm_head.weight, []
    for scale in (1, 1e-4):
        weight.main_grad.zero_()
        with trainer.autocast_smart_context_manager():
            loss = model(ids, labels=ids)[0]
        (loss * scale).backward()
        halves.append(job.values(weight.main_grad))
    overwrite(weight.main_grad, paddle.to_tensor(halves[0]))
    with trainer.autocast_smart_context_manager():
        loss = model(ids, labels=ids)[0]
    (loss * 1e-4).backward()
    return halves, job.values(weight.main_grad)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_half_gradients_add_up_in_fp32(dtype, tmp_path):
    (((large, small), total),) = on_ranks(1, accumulate, tmp_path, dtype)
    assert (total != large).mean() > 0.5
    np.testing.assert_array_equal(total, large + small)


def pruned_inside_auto_cast(method):
    enable_cpu_parallel()
    half, full = llama(dtype="bfloat16").to(dtype="bfloat16"), llama()
    with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
        prune_model(half, method=method, calibration=[Tokens().ids])
    prune_model(full, method=method, calibration=[Tokens().ids])
    return linears(weights(half)), linears(weights(full))


def test_prune_model_inside_auto_cast_gives_about_the_weights_of_float32():
    half, full = on_ranks(1, pruned_inside_auto_cast, "wanda")[0]
    assert all(
        is_2_4(half[name]) and np.isclose(half[name], full[name], atol=0.01).mean() > 0.9 for name in full
    )
