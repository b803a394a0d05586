"""The chunked merge: a save joins a tensor's shards on one rank's host, within a budget of device memory.

PaddleNLP gathers each full tensor on one device. Its remedy for large ones starts at a fixed 5 GiB, always
takes four chunks, fails on 1-D tensors, and needs three times the tensor on the host. Here the destination
allocates the result on its host, and the other ranks send it their shards chunk by chunk. Only one chunk is
on its device at a time. The files that result are PaddleNLP's, bit for bit.

- `tensors.py` merges one tensor. The other two files decide which tensors, and on which rank.
- `tensor_parallel.py` merges the weights or the optimizer state of a tensor-parallel model.
- `split_param.py` merges the flat slices into which `split_param` cuts the optimizer state.

`merging_in_chunks` puts those in the place of PaddleNLP's functions.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from paddlenlp.trainer import TrainingArguments
from paddlenlp.trainer.unified_checkpoint import unified_checkpoint
from paddlenlp.transformers.conversion_utils import ConversionMixin

from ...runtime.patching import replaced
from .split_param import OptimizerMerge
from .tensor_parallel import merge_on_first_rank, merge_unified


@contextmanager
def merging_in_chunks(args: TrainingArguments, budget: int) -> Iterator[None]:
    """Use the chunked merge for the length of one save, so that other Trainers keep PaddleNLP's own.

    Args:
        args: The arguments of the Trainer that saves.
        budget: The most bytes that a merge may stage on a device.
    """
    optimizer_merge = OptimizerMerge(args, budget)
    with (
        replaced(ConversionMixin, "merge_tensor_parallel", classmethod(partial(merge_on_first_rank, budget))),
        replaced(unified_checkpoint, "merge_tensor_parallel_with_shard", partial(merge_unified, budget)),
        replaced(unified_checkpoint, "gather_splited_param_for_optimizer", optimizer_merge.gather_slices),
        replaced(unified_checkpoint, "merge_tensor_parallel_for_optimizer", optimizer_merge.merge_shards),
    ):
        yield
