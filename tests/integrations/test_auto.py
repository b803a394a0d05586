import numpy as np
import paddle
import pytest
from paddle import distributed as dist
from paddlenlp.trainer import TrainerCallback
from paddlenlp.transformers import LlamaForCausalLM3DAuto, LlamaPretrainingCriterion3DAuto

from paddlenlp_asp import (
    ASPAutoTrainer,
    ASPAutoTrainingArguments,
    check_sparsity,
    create_mask,
    decorate,
    enable_cpu_parallel,
    load_pretrained,
    prune_model,
)
from paddlenlp_asp.runtime.tensors import flat_view, local, overwrite
from tests.parallel import auto_job, job
from tests.parallel.auto_job import assert_blocks_close, block, mesh_of
from tests.parallel.checks import (
    STAGE1,
    STEPS,
    TENSOR,
    assert_close,
    assert_same_cost_of_pruning,
    assert_same_losses,
    one_process,
    run_each,
    sparse_from,
)
from tests.parallel.test_mixed_precision import amp
from tests.ranks import RankError, on_ranks
from tests.support import Tokens, is_2_4, weights

pytestmark = pytest.mark.slow
MODES = {"data": (2, {}), "tensor": (2, TENSOR), "stage1": (2, STAGE1)}
MORE = {
    "one process": (1, {}),
    "accumulation": (2, {"gradient_accumulation_steps": 2}),
    "tensor x stage1": (4, TENSOR | STAGE1),
    "stage2": (2, {"sharding": "stage2"}),
    "stage3": (2, {"sharding": "stage3"}),
}
SAVING = {"save_strategy": "steps", "save_steps": 2}


def assert_equals_one_process(results, reference, start=0, steps=STEPS):
    for result in results:
        assert_same_losses(result, reference, resumed_at=steps.start)
        assert_blocks_close(result.blocks, reference.weights)
        assert result.sparse_at_forward == sparse_from(start, steps)


@pytest.mark.parametrize("mode", MODES | MORE)
@pytest.mark.exhaustive(cases="stage2|accumulation|tensor x stage1")
def test_equals_one_process_and_saves_an_ordinary_model(mode, tmp_path):
    count, flags = (MODES | MORE)[mode]
    results = on_ranks(count, auto_job.train, tmp_path, **flags)
    assert_equals_one_process(results, one_process())
    assert results[0].mask_bytes == one_process().mask_bytes // (2 if "tensor" in mode or "3" in mode else 1)
    assert {entry["asp_density"] for entry in results[0].logs if "loss" in entry} == {0.5}
    assert_same_cost_of_pruning(results, one_process())
    assert_close(weights(load_pretrained(tmp_path)[0]), one_process().weights)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.exhaustive(cases="data|stage1")
def test_pruned_later_by_the_callback_and_resumed(mode, tmp_path):
    count, flags = MODES[mode]
    later = {"asp_start_step": 3, "max_steps": 6}
    run = flags | later | SAVING | {"entry": "callback"}
    step = 2 if mode == "data" else 4
    resume = tmp_path / f"0/checkpoint-{step}"
    full, resumed = run_each(count, tmp_path, [run, run | {"resume": resume}], auto_job.train)
    assert_equals_one_process(full, one_process(**later), start=3, steps=range(6))
    assert_equals_one_process(resumed, one_process(**later), start=3, steps=range(step, 6))


def test_a_resume_in_a_later_epoch_sees_the_same_batches(tmp_path):
    run = SAVING | {"shuffled": True, "size": 3, "max_steps": 8, "gradient_accumulation_steps": 2}
    full, again = run_each(2, tmp_path, [run, run | {"resume": tmp_path / "0/checkpoint-4"}], auto_job.train)
    assert again[0].losses == full[0].losses[2:]


def test_the_best_model_comes_back_and_old_checkpoints_go(tmp_path):
    worst = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    each = SAVING | {"evaluation_strategy": "steps", "eval_steps": 2, "max_steps": 6, "save_total_limit": 2}
    for result in on_ranks(2, auto_job.train, tmp_path, **TENSOR | worst | each):
        assert_blocks_close(result.blocks, one_process(max_steps=2).weights)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-6"]


def test_the_stock_auto_trainer_cannot_resume(tmp_path):
    # Not saved by the stock Trainer, whose ranks all write trainer_state.json at once, and can garble it.
    on_ranks(2, auto_job.train, tmp_path, asp=False, **SAVING)
    with pytest.raises(RankError, match="check_resumable_locally"):
        on_ranks(2, auto_job.train, tmp_path, "stock", resume=str(tmp_path / "checkpoint-2"))


class OverflowOnRank1(TrainerCallback):
    def __init__(self):
        self.notes = []

    def on_optimizer_begin(self, args, state, control, model, scaler, **_):
        gradient = local(model.llama.layers[0].mlp.up_proj.weight.grad)
        assert gradient.dtype == paddle.float32
        if scaler and state.global_step == 1 and dist.get_rank() == 1:
            overwrite(flat_view(gradient, 0, 1), paddle.full([1], np.inf))

    def on_optimizer_end(self, args, state, control, model, scaler, **_):
        values = b"".join(block(weight)[0].tobytes() for weight in model.parameters())
        self.notes.append((scaler and float(local(scaler._scale)), values))


@pytest.mark.parametrize(("mode", "dtype"), [*((mode, "fp16") for mode in MODES), ("stage1", "bf16")])
@pytest.mark.exhaustive(cases="(data|stage1)-fp16")
def test_half_precision_with_master_gradients(mode, dtype, tmp_path):
    count, flags = MODES[mode]
    run = flags | amp(dtype) | SAVING
    results = on_ranks(count, auto_job.train, tmp_path, callbacks=[OverflowOnRank1], **run)
    saved = weights(load_pretrained(tmp_path)[0])
    for result in results:
        assert result.sparse_at_forward == sparse_from(0, STEPS)
        assert_blocks_close(result.masters, saved, tolerance=0.01)
        assert result.losses == pytest.approx(one_process().losses, abs=0.03)
        scales, (first, second, third, _) = zip(*result.notes[0], strict=True)
        assert second != third
        assert dtype == "bf16" or (scales, second) == ((1024, 512, 512, 512), first)
    again = on_ranks(count, auto_job.train, tmp_path / "again", resume=tmp_path / "checkpoint-2", **run)
    assert_blocks_close(again[1].blocks, saved, tolerance=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            TENSOR | {"config": {"intermediate_size": 44}},
            "down_proj.weight: axis 0 of [44, 48] makes 22 a rank",
        ),
        ({"pipeline_parallel_degree": 2}, "crashes on a CPU"),
        ({"to_static": True}, "to_static with enable_auto_parallel"),
    ],
)
def test_rejected(flags, message, tmp_path):
    for rejection in on_ranks(2, job.rejection, auto_job.train, tmp_path, **flags):
        assert message in rejection


def two_layers(meshes, placements):
    enable_cpu_parallel()
    dist.init_parallel_env()
    paddle.seed(0)
    model = paddle.nn.LayerList([paddle.nn.Linear(16, 16, bias_attr=False) for _ in range(2)])
    for layer, mesh, placement in zip(model, meshes, placements, strict=True):
        layer.weight = dist.shard_tensor(layer.weight, mesh, [placement]) if mesh else layer.weight
    return model, paddle.optimizer.AdamW(0.01, epsilon=1e-6, parameters=model.parameters())


def plain_loop(order, sharded):
    mesh = mesh_of(0, 1) if order else None
    model, optimizer = two_layers(
        [mesh] * 2, [dist.Replicate()] * 2 if sharded else [dist.Shard(1), dist.Shard(0)]
    )
    scaler = paddle.amp.GradScaler(init_loss_scaling=8)
    for action in (order or "prune decorate").split():
        if action == "shard":
            optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("x", mesh) if sharded else None)
            scaler = dist.shard_scaler(scaler)
        else:
            prune_model(model) if action == "prune" else decorate(optimizer)
    for _ in range(3):
        inputs = paddle.randn([4, 16])
        inputs = (
            dist.shard_tensor(inputs, mesh, [dist.Shard(0) if sharded else dist.Replicate()])
            if mesh
            else inputs
        )
        with paddle.amp.auto_cast():
            loss = model[1](model[0](inputs).tanh()).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
    return {name: block(weight) for name, weight in model.state_dict().items()}


@pytest.mark.parametrize("sharded", [False, True], ids=["tensor", "stage1"])
@pytest.mark.parametrize("order", ["prune decorate shard", "shard decorate prune"])
def test_a_plain_loop(order, sharded):
    full = {name: values for name, (values, _) in on_ranks(1, plain_loop, "", False)[0].items()}
    assert all(map(is_2_4, full.values()))
    for blocks in on_ranks(2, plain_loop, order, sharded):
        assert_blocks_close(blocks, full)


def overflow_on_another_mesh(decorated):
    meshes, rank = [mesh_of(0), mesh_of(1)], dist.get_rank()
    model, optimizer = two_layers(meshes, [dist.Replicate()] * 2)
    optimizer = dist.shard_optimizer(optimizer)
    scaler = dist.shard_scaler(paddle.amp.GradScaler(init_loss_scaling=8))
    if decorated:
        assert len(prune_model(model).pruned) == 2
        decorate(optimizer)
    history = []
    for step in range(3):
        inputs = paddle.full([4, 16], np.inf if (step, rank) == (1, 1) else 1.0)
        with paddle.amp.auto_cast():
            loss = model[rank](dist.shard_tensor(inputs, meshes[rank], [dist.Replicate()])).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
        history.append((float(local(scaler._scale)), block(model[rank].weight)[0]))
    return history


def test_an_overflow_on_one_mesh_reaches_the_other():
    for history in on_ranks(2, overflow_on_another_mesh, True):
        scales, (first, second, third) = zip(*history, strict=True)
        assert scales == (8, 4, 4)
        assert first.tobytes() == second.tobytes() != third.tobytes()
        assert is_2_4(third)


def test_with_the_stock_scaler_it_does_not():
    assert [history[-1][0] for history in on_ranks(2, overflow_on_another_mesh, False)] == [8, 4]


def step(model, optimizer):
    model[1](model[0](paddle.ones([4, 16]))).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()


def load_between_steps(folder):
    model, optimizer = two_layers([mesh_of(0, 1)] * 2, [dist.Shard(1), dist.Shard(0)])
    weight, start = model[0].weight, np.random.default_rng(0).normal(size=(16, 16)).astype("float32")
    dense, mask = check_sparsity(weight), block(create_mask(weight))[0]
    prune_model(model)
    dist.save_state_dict(model.state_dict(), str(folder))
    weight.set_value(start)
    step(model, optimizer := decorate(dist.shard_optimizer(optimizer)))
    between = block(weight)[0]
    dist.load_state_dict(model.state_dict(), str(folder))
    step(model, optimizer)
    return (dense, check_sparsity(weight)), mask, between, block(weight)[0]


def test_a_distributed_load_brings_its_own_mask(tmp_path):
    for verdicts, mask, between, after in on_ranks(2, load_between_steps, tmp_path):
        assert verdicts == (False, True)
        assert ((between != 0) != mask).any()
        np.testing.assert_array_equal(after != 0, mask)


def prune_before_sharding():
    model, _ = two_layers([None] * 2, [None] * 2)
    prune_model(model)
    model[0].weight = dist.shard_tensor(model[0].weight, mesh_of(0, 1), [dist.Shard(1)])
    step(model, decorate(paddle.optimizer.AdamW(parameters=model.parameters())))


def test_pruning_before_shard_tensor_is_rejected():
    assert all(
        "after shard_tensor" in rejection for rejection in on_ranks(2, job.rejection, prune_before_sharding)
    )


def loss_with_left_padding(folder, flash):
    """Returns the losses under semi-auto parallel, with zeros and with other ids in the padding."""
    ids, mask, losses = Tokens(job.BATCH).ids[:, :8], np.int64(np.arange(8) >= 3), []
    for filler in (0, 7):
        args = job.arguments(
            folder / str(filler), ASPAutoTrainingArguments, asp=True, max_steps=1, logging_steps=1
        )
        config = job.config_for("Llama", job.SIZES | {"use_flash_attention": flash})
        model = LlamaForCausalLM3DAuto(config)
        model.set_state_dict(job.initial_weights("Llama", job.SIZES))
        data = [
            {
                "input_ids": np.where(mask, row, filler),
                "attention_mask": mask,
                "labels": np.where(mask, row, -100),
            }
            for row in ids
        ]
        criterion = LlamaPretrainingCriterion3DAuto(config)
        losses.append(
            ASPAutoTrainer(model=model, criterion=criterion, args=args, train_dataset=data)
            .train()
            .training_loss
        )
    return losses


def test_the_padding_mask_is_honoured_with_and_without_flash_attention(tmp_path):
    runs = [{"flash": False}, {"flash": True}]
    for plain, flash in on_ranks(2, job.run_each, loss_with_left_padding, tmp_path, runs):
        assert [*plain, *flash] == pytest.approx([plain[0]] * 4, abs=1e-5)
