"""A sparse step against the dense step on two ranks, and the ranks' mask bytes against one process's.

Short dense and sparse runs take turns in one launch, so that both meet the same drift. Arguments name modes.
"""

import statistics
import sys
import time
from typing import Any

import numpy as np
import ranks
from harness import report

# isort: split
from paddlenlp import transformers
from paddlenlp.datasets import MapDataset
from paddlenlp.trainer import TrainerCallback

from paddlenlp_asp import ASPTrainer, ASPTrainingArguments
from paddlenlp_asp.pruning.held import mask_of
from paddlenlp_asp.upstream.ranks import from_all_ranks

HALF = {"sharding": "stage1", "bf16": True, "amp_master_grad": True}
MODES: dict[str, dict[str, Any]] = {
    "data": {},
    "tensor": {"tensor_parallel_degree": 2},
    "pipeline": {"pipeline_parallel_degree": 2, "gradient_accumulation_steps": 2},
    "stage1": {"sharding": "stage1"},
    "split_param": HALF | {"sharding_parallel_config": "split_param enable_stage1_allgather_overlap"},
    "stage2": {"sharding": "stage2"},
    "stage3": {"sharding": "stage3"},
}
# The MLP's weights are large enough for stage 3 to slice, and the attention's are not.
WIDTH, INNER, LAYERS, LENGTH = 512, 2304, 2, 128
ROUNDS, STEPS = 6, 5


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def short_run(args: ASPTrainingArguments) -> tuple[list[float], int]:
    """The times of the steps after the first, and this rank's mask bytes."""
    config = transformers.LlamaConfig(
        1024,
        WIDTH,
        INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=8,
        use_cache=False,
        tensor_parallel_degree=args.tensor_parallel_degree,
        tensor_parallel_rank=args.tensor_parallel_rank,
    )
    piped = args.pipeline_parallel_degree > 1
    model = (transformers.LlamaForCausalLMPipe if piped else transformers.LlamaForCausalLM)(config)
    rows = np.random.default_rng(0).integers(0, 1024, (64, LENGTH + 1))
    data, clock = MapDataset([{"input_ids": row[:-1], "labels": row[1:]} for row in rows]), Clock()
    ASPTrainer(model=model, args=args, train_dataset=data, callbacks=[clock]).train()
    masks = filter(None, map(mask_of, model.parameters()))
    return list(np.diff(clock.ends)), sum(mask.bytes_held for mask in masks)


def measure(mode: str) -> None:
    batch = 4 if mode == "tensor" else 2
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    flags = {"device": "cpu", "max_steps": STEPS, "per_device_train_batch_size": batch} | quiet | MODES[mode]
    args = ASPTrainingArguments("out", **flags)  # type: ignore[arg-type]
    ratios = []
    for turn in range(ROUNDS):
        runs = {}
        for args.asp in (bool(turn % 2), not turn % 2):
            runs[args.asp] = short_run(args)
        ratios.append(statistics.median(runs[True][0]) / statistics.median(runs[False][0]))
    report(f"{mode}: sparse step against dense", statistics.median(ratios), "x", at_most=1.03)
    report("  spread of the rounds", statistics.stdev(ratios), "x")
    share = sum(from_all_ranks(runs[True][1])) / (LAYERS * WIDTH * (4 * WIDTH + 3 * INNER))
    report("  mask bytes of all ranks against one process", share, "x", at_most=0 if mode == "data" else 1.1)


if __name__ == "__main__":
    for name in sys.argv[1:] or MODES:
        measure(name) if ranks.is_rank() else ranks.launch(__file__, name)
