"""The chunked merge beside PaddleNLP's merge_large_tensor_parallel, on two ranks, and a complete save_model.

Memory is the rise of the destination's peak resident size. Staging is the most that a rank hands to one
communication call, beyond views of its own weight: on a GPU, that is the device memory that a merge needs.
"""

import functools
import gc
import re
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ranks
from harness import report, seconds

# isort: split
import paddle
from paddle import distributed
from paddle.distributed import fleet
from paddlenlp.trainer import Trainer
from paddlenlp.trainer.unified_checkpoint.utils import merge_large_tensor_parallel
from paddlenlp.transformers import LlamaConfig, LlamaModel
from paddlenlp.transformers.conversion_utils import get_tensor_parallel_merge_func

from paddlenlp_asp import ASPTrainer, ASPTrainingArguments
from paddlenlp_asp.runtime.patching import replaced
from paddlenlp_asp.runtime.ranks import all_gather_objects
from paddlenlp_asp.storage.merge.tensors import merge_tensor

MB = 2**20


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def cost(work: Callable[[], object]) -> tuple[float, int]:
    """Return the seconds, and the rise of peak memory."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    distributed.barrier()
    return seconds(work), resident("VmHWM") - before


def staging_of(work: Callable[[], object], weight: paddle.Tensor) -> int:
    sizes = [0]

    def spy(real: Callable[..., Any], tensor: paddle.Tensor, *args: Any, **kwargs: Any) -> Any:
        tensors = [tensor, *(args[0] if args and isinstance(args[0], list) else ())]
        staged = [tensor for tensor in tensors if not tensor._is_shared_buffer_with(weight)]
        sizes.append(sum(int(tensor.size) * tensor.element_size() for tensor in staged))
        return real(tensor, *args, **kwargs)

    with ExitStack() as stack:
        for owner, name in [(distributed, "send"), (distributed, "recv"), (distributed.stream, "gather")]:
            stack.enter_context(replaced(owner, name, functools.partial(spy, getattr(owner, name))))
        work()
    return max(all_gather_objects(max(sizes)))


def compare_merges(rows: int, column: bool, budget_mb: int) -> None:
    group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
    weight, budget = paddle.ones([rows, 8192]), budget_mb * MB
    size = 2 * 4 * rows * 8192
    action = functools.partial(get_tensor_parallel_merge_func(2, group.rank), is_column=column)
    ours = functools.partial(merge_tensor, weight, action, group, 0, budget)
    theirs = functools.partial(merge_large_tensor_parallel, weight, group, action, 0, group.rank == 0)
    turns = [(cost(ours), cost(theirs)) for _ in range(5)]
    title = f"{size / MB:,.0f} MB by {'column' if column else 'row'}, budget {budget_mb} MB"
    speed = statistics.median(other[0] / own[0] for own, other in turns)
    report(f"{title}: speed against PaddleNLP", speed, "x", at_least=1.5)
    report("  staging, against the budget", staging_of(ours, weight) / budget, "x", at_most=1)
    report("  PaddleNLP's, against the same", staging_of(theirs, weight) / budget, "x")
    own, other = (max(turn[which][1] for turn in turns) for which in (0, 1))
    report("  destination's memory, against the tensor", own / size, "x", at_most=1 + 1.2 * budget / size)
    report("  PaddleNLP's", other / size, "x")


def compare_saves(args: ASPTrainingArguments) -> None:
    """Compare the peak memory of saving a model that is mostly its 1 GiB embedding."""
    sizes = {"vocab_size": 2**20, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    split = {"tensor_parallel_degree": 2, "tensor_parallel_rank": args.tensor_parallel_rank}
    model = LlamaModel(LlamaConfig(**sizes, **split, num_attention_heads=4))
    for args.unified_checkpoint in (False, True):
        args.unified_checkpoint_config = []
        for cls in (ASPTrainer, Trainer):
            save = functools.partial(cls(model=model, args=args).save_model, merge_tensor_parallel=True)
            peak = max(all_gather_objects(cost(save)[1])) / 2**30
            title = f"{cls.__name__}.save_model, unified {args.unified_checkpoint}: peak against the tensor"
            report(title, peak, "x", at_most=1.25 if cls is ASPTrainer else 0)


def main() -> None:
    flags: dict[str, Any] = {"device": "cpu", "tensor_parallel_degree": 2, "report_to": "none"}
    args = ASPTrainingArguments("out", tp_merge_chunk_mb=16, **flags)
    for rows in (16384, 1638):
        for column, budget_mb in [(True, 256), (True, 16), (False, 16)]:
            compare_merges(rows, column, budget_mb)
    compare_saves(args)


if __name__ == "__main__":
    main() if ranks.is_rank() else ranks.launch(__file__)
