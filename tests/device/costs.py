"""A short run in each parallel mode, with its costs. The tests and benchmarks/device_memory.py share it."""

from types import SimpleNamespace

from tests.device.meter import Meter
from tests.device.ranks import on_devices
from tests.device.shipped import MODELS, SCALE, scaled_budgets
from tests.parallel import job
from tests.parallel.checks import PIPELINE, STAGE1, TENSOR, split_param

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
    "stage2": (2, HALF | {"sharding": "stage2"}),
    "stage3": (4, STAGE3),
    "tensor x split_param": (4, SPLIT_PARAM | TENSOR),
}


def measure(count, folder, door="flags", config=LLAMA, **flags):
    """Train for four steps on `count` devices, with a checkpoint at the end."""
    ranks = on_devices(count, _train, folder, door, config, flags)
    files = [path for path in (folder / "checkpoint-4").rglob("*") if path.is_file()]
    size = sum(path.stat().st_size for path in files)
    return SimpleNamespace(
        ranks=ranks,
        save_against_step=max(costs["save"][-1].peak / costs["step"][-1].peak for costs in ranks),
        copied_against_size=sum(costs["save"][-1].host_bytes for costs in ranks) / size,
        copies_in_step=sum(costs["step"][-1].host_copies for costs in ranks),
        copies_in_log=sum(costs["log"][-1].host_copies for costs in ranks),
    )


def _train(folder, door, config, flags):
    meter = Meter()
    budget = {"tp_merge_chunk_mb": 256 / SCALE} if door == "flags" else {}
    flags = {"save_strategy": "steps", "save_steps": 4} | budget | flags
    trainer = job.make_trainer(folder, door, config, [meter], flags, watching=False)[0]
    with scaled_budgets():
        trainer.train()
    return dict(meter.costs)
