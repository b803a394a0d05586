"""A sparse step against the dense step on two ranks, and the ranks' mask bytes against one process's.

A dense and a sparse Trainer take turns step by step, so that both meet the same drift. Arguments name modes.
"""

import copy
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import ranks
from harness import report

# isort: split
from paddle import distributed
from paddlenlp import transformers
from paddlenlp.datasets import MapDataset
from paddlenlp.trainer import TrainerCallback

from paddlenlp_asp import ASPTrainer, ASPTrainingArguments
from paddlenlp_asp.pruning.mask_state import mask_of
from paddlenlp_asp.runtime.ranks import all_gather_objects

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
STEPS, WARM_UP = 33, 3


class Turns(TrainerCallback):
    """Lets one Trainer's thread run for a step, then the other's."""

    def __init__(self) -> None:
        self.go = threading.Semaphore(0)
        self.other = self
        self.times: list[float] = []
        self._start = 0.0

    def on_step_end(self, *_: Any, **__: Any) -> None:
        # So that a step owns all of its ranks' work, and no wait for the step before.
        distributed.barrier()
        self.times.append(time.perf_counter() - self._start)
        self.other.go.release()
        self.go.acquire()
        self._start = time.perf_counter()


def train(args: ASPTrainingArguments, turns: Turns) -> int:
    """Returns this rank's mask bytes."""
    turns.go.acquire()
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
    rows = np.random.default_rng(0).integers(0, 1024, (4 * STEPS, LENGTH + 1))
    data = MapDataset([{"input_ids": row[:-1], "labels": row[1:]} for row in rows])
    ASPTrainer(model=model, args=args, train_dataset=data, callbacks=[turns]).train()
    turns.other.go.release()
    masks = filter(None, map(mask_of, model.parameters()))
    return sum(mask.stored.size for mask in masks if mask.stored is not None)


def measure(mode: str) -> None:
    batch = 4 if mode == "tensor" else 2
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    flags = {"device": "cpu", "max_steps": STEPS, "per_device_train_batch_size": batch} | quiet | MODES[mode]
    args = ASPTrainingArguments("out", **flags)  # type: ignore[arg-type]
    sparse_args = copy.copy(args)
    sparse_args.asp = True
    dense, sparse = Turns(), Turns()
    dense.other, sparse.other = sparse, dense
    dense.go.release()
    with ThreadPoolExecutor(2) as threads:
        mask_bytes = sum(threads.map(train, (args, sparse_args), (dense, sparse)))
    ratios = np.divide(sparse.times, dense.times)[WARM_UP:]
    report(f"{mode}: sparse step against dense", float(np.median(ratios)), "x", at_most=1.03)
    medians = np.median(np.random.default_rng(0).choice(ratios, (1000, len(ratios))), axis=1)
    report("  standard error", float(medians.std()), "x")
    share = sum(all_gather_objects(mask_bytes)) / (LAYERS * WIDTH * (4 * WIDTH + 3 * INNER))
    report("  mask bytes of all ranks against one process", share, "x", at_most=0 if mode == "data" else 1.1)


if __name__ == "__main__":
    for name in sys.argv[1:] or MODES:
        measure(name) if ranks.is_rank() else ranks.launch(__file__, name)
