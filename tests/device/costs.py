"""A short run in each parallel mode, with its costs. The tests and benchmarks/device_memory.py share it."""

from types import SimpleNamespace

from paddlenlp_asp.runtime import optimizers
from tests.device.meter import Meter
from tests.device.ranks import on_devices
from tests.device.shipped import MODELS, SCALE, scaled_budgets
from tests.parallel import job
from tests.parallel.checks import PIPELINE, STAGE1, TENSOR, split_param
from tests.support import weights

LLAMA = MODELS["llama"] | {"num_hidden_layers": 4}
HALF = {"bf16": True, "fp16_opt_level": "O2"}
MASTER_GRAD = HALF | {"amp_master_grad": True}
SPLIT_PARAM = split_param("enable_stage1_overlap enable_stage1_allgather_overlap") | {
    "fp16_opt_level": "O2",
    "sharding_comm_buffer_size_MB": 256 // SCALE,
}
STAGE3 = HALF | {"sharding": "stage3", "unified_checkpoint": False}
MODES = {
    "one device": (1, MASTER_GRAD),
    "data": (2, HALF),
    "tensor": (2, MASTER_GRAD | TENSOR),
    "pipeline": (2, MASTER_GRAD | PIPELINE),
    "stage1": (2, MASTER_GRAD | STAGE1),
    "split_param": (2, SPLIT_PARAM),
    "split_param, async save": (2, SPLIT_PARAM | {"unified_checkpoint_config": "async_save"}),
    "split_param, not unified": (2, SPLIT_PARAM | {"unified_checkpoint": False}),
    "split_param, shards kept": (4, SPLIT_PARAM | {"unified_checkpoint_config": "ignore_merge_optimizer"}),
    "stage2": (2, HALF | {"sharding": "stage2"}),
    "stage3": (4, STAGE3),
    "tensor x split_param": (4, SPLIT_PARAM | TENSOR),
}


def measure(count, folder, entry="flags", config=LLAMA, resumes=True, **flags):
    """Train for three steps on `count` devices, with a checkpoint after two. Then resume from that."""
    first = on_devices(count, _train, folder, entry, config, flags)
    checkpoint = folder / "checkpoint-2"
    size = sum(path.stat().st_size for path in checkpoint.rglob("*") if path.is_file())
    result = SimpleNamespace(
        first=first,
        save_against_step=max(rank.costs["save"][0].peak / rank.costs["step"][1].peak for rank in first),
        copied_against_size=sum(rank.costs["save"][0].host_bytes for rank in first) / size,
        copies_in_step=max(rank.costs["step"][1].host_copies for rank in first),
        copies_in_log=max(rank.costs["log"][0].host_copies for rank in first),
    )
    if resumes:
        result.resumed = on_devices(count, _train, folder, entry, config, flags, str(checkpoint))
        result.resume_against_fresh_run = max(
            _peak_outside_saves(again) / _peak_outside_saves(rank)
            for rank, again in zip(first, result.resumed, strict=True)
        )
    return result


def copies_in_step_and_log(folder, runs):
    """For each entry and its flags, how often this rank copies to the host in a step, and for a log line."""
    found = [_train(folder, entry, {}, flags | {"save_strategy": "no"}).costs for entry, flags in runs]
    return [(run["step"][1].host_copies, run["log"][0].host_copies) for run in found]


def _peak_outside_saves(rank):
    return max(cost.peak for cost in rank.costs["start"] + rank.costs["step"])


def _train(folder, entry, config, flags, resume=None):
    meter = Meter()
    budget = {"tp_merge_chunk_mb": 256 / SCALE} if entry == "flags" else {}
    flags = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2} | budget | flags
    trainer = job.make_trainer(folder, entry, config, [meter], flags, watching=False)[0]
    with scaled_budgets():
        trainer.train(resume)
    if wrapper := optimizers.stage3_wrapper(trainer.optimizer):
        wrapper.get_all_parameters(convert2cpu=True)
    return SimpleNamespace(costs=dict(meter.costs), weights=weights(trainer.model))
