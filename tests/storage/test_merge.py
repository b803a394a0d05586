"""The chunked merge against PaddleNLP's own, on real ranks."""

import functools
import json
import random

import numpy as np
import paddle
import pytest
from paddle import distributed
from paddlenlp.trainer import Trainer
from paddlenlp.transformers.conversion_utils import get_tensor_parallel_merge_func
from paddlenlp.utils.distributed import distributed_gather
from safetensors.numpy import load_file

from paddlenlp_asp import ASPError, ASPTrainingArguments, enable_cpu_parallel, load_pretrained
from paddlenlp_asp.runtime.patching import Overlay, replaced
from paddlenlp_asp.storage.merge import tensors as merge
from tests.parallel import job
from tests.parallel.checks import FUSED, PIPELINE, TENSOR, assert_close, saved_weights, split_param
from tests.ranks import RankError, on_ranks
from tests.support import weights

pytestmark = pytest.mark.slow
STOCK = get_tensor_parallel_merge_func(2, 0, num_attention_heads=2)


def interleave(tp_shards):
    return np.stack(tp_shards, -1)


ACTIONS = {
    "column": functools.partial(STOCK, is_column=True),
    "row": functools.partial(STOCK, is_column=False),
    "bare": STOCK,
    "fused ffn": functools.partial(STOCK, is_column=True, is_naive_2fuse=True),
    "fused rows": functools.partial(STOCK, is_column=False, is_naive_2fuse=True),
    "fused qkv": functools.partial(STOCK, is_column=True, is_naive_3fuse=True),
    "old qkv": functools.partial(STOCK, is_column=True, is_old_qkv=True),
    "transposed": functools.partial(STOCK, is_column=False, transpose=True),
    "custom": interleave,
}


def random_cases(seeds):
    enable_cpu_parallel()
    group = distributed.init_parallel_env()
    for seed in seeds:
        rng = random.Random(seed)
        name = list(ACTIONS)[seed % len(ACTIONS)]
        shape = [6 * rng.randint(1, 5) for _ in range(2 if name == "transposed" else rng.randint(1, 3))]
        dtype, dst = rng.choice(["float32", "float16", "bfloat16"]), rng.randrange(group.nranks)
        budget = (
            int(2 ** rng.uniform(4, 9 if len(shape) < 3 else 18)) + (len(shape) > 1) * np.prod(shape) // 20
        )
        values = np.random.default_rng([seed, group.rank]).normal(size=shape)
        # The sign of zero carries the mask.
        tensor = paddle.to_tensor(np.where(values < 0, -0.0, values).astype("float32")).astype(dtype)
        before, case = tensor.numpy(), (seed, name, shape, dtype, budget)
        tp_shards = distributed_gather(tensor.clone(), dst, group, offload=True)
        merged = merge.merge_tensor(tensor, ACTIONS[name], group, dst, int(budget))
        assert tensor.numpy().tobytes() == before.tobytes(), case
        if group.rank != dst:
            assert merged is None
            continue
        expected = ACTIONS[name](tp_shards)
        assert (merged.shape, merged.dtype) == (expected.shape, expected.dtype), case
        assert merged.tobytes() == expected.tobytes(), case
    return len(seeds)


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.exhaustive(cases="4")
def test_any_layout_shape_dtype_and_budget_gives_paddlenlps_bits(count):
    cases = 180 // count
    assert on_ranks(count, random_cases, range(cases)) == [cases] * count


def random_grids(seeds):
    """Two tensor-parallel shards, each cut at a random place between two sharding ranks."""
    enable_cpu_parallel()
    group, rank = distributed.init_parallel_env(), distributed.get_rank()
    for seed in seeds:
        rng = np.random.default_rng(seed)
        action = list(ACTIONS.values())[seed % len(ACTIONS)]
        tp_shards = np.float32(rng.normal(size=(2, *6 * rng.integers(1, 4, 2))))
        size = tp_shards[0].size
        cut, dst, budget = (int(rng.integers(*span)) for span in [(1, size), (0, 4), (16, 4 * size)])
        shards = [merge.FlatShard(at, at // 2, *[(0, cut), (cut, size - cut)][at % 2]) for at in range(4)]
        own = paddle.to_tensor(tp_shards[rank // 2].ravel()[shards[rank].begin :][: shards[rank].size])
        merged = merge.merge_shards(own, tp_shards.shape[1:], shards, action, dst, [group], budget)
        assert np.array_equal(merged, action(list(tp_shards))) if rank == dst else merged is None, seed
    return len(seeds)


def test_slices_that_start_anywhere_in_a_row():
    assert on_ranks(4, random_grids, range(45)) == [45] * 4


def save_both_ways(folder, flags):
    """The same trained state, saved by ASPTrainer and by a stock Trainer beside it."""
    ours, _, _ = job.make_trainer(folder / "ours", "flags", flags.pop("config", None), [], flags)
    ours.train()
    stock = Trainer(model=ours.model, args=ours.args, train_dataset=ours.train_dataset)
    stock.optimizer, stock.lr_scheduler, stock.state = ours.optimizer, ours.lr_scheduler, ours.state
    merges = []
    real = merge._stream
    with replaced(merge, "_stream", lambda *args: merges.append(1) or real(*args)):
        ours.save_model(merge_tensor_parallel=True)
        by_ours = len(merges)
        ours.args.output_dir = ours.args.output_signal_dir = str(folder / "stock")
        if "async_save" in ours.args.unified_checkpoint_config:
            ours.args.unified_checkpoint_config = []
        stock._save_checkpoint(ours.model_wrapped)
        stock.save_model(merge_tensor_parallel=True)
    return by_ours, len(merges) - by_ours


O2 = {"fp16_opt_level": "O2", "amp_master_grad": True}
GROUPED = {"config": FUSED["config"] | {"intermediate_size": 96, "hidden_size": 64, "num_attention_heads": 8}}
SHARDS_KEPT = {"unified_checkpoint_config": "ignore_merge_optimizer"}
SAVES = {
    "llama": (2, TENSOR),
    "qwen2 with biases": (2, TENSOR | {"config": {"family": "Qwen2", "num_key_value_heads": 2}}),
    "fused bf16": (2, TENSOR | GROUPED | O2 | {"bf16": True}),
    "async fp16": (
        2,
        TENSOR | O2 | {"fp16": True, "scale_loss": 8, "unified_checkpoint_config": "async_save"},
    ),
    "four ranks": (
        4,
        {"tensor_parallel_degree": 4, "config": GROUPED["config"] | {"num_key_value_heads": 4}},
    ),
    "pipeline": (4, TENSOR | PIPELINE),
    "split_param": (4, TENSOR | split_param() | O2 | GROUPED),
    "split_param, four ranks": (4, split_param() | O2 | GROUPED),
    "split_param, shards kept": (4, TENSOR | split_param() | O2 | GROUPED | SHARDS_KEPT),
}


@pytest.mark.parametrize("case", SAVES)
@pytest.mark.exhaustive(cases="qwen2.*|.*four ranks|async fp16")
def test_unified_checkpoints_are_paddlenlps_bit_for_bit(case, tmp_path):
    count, flags = SAVES[case]
    saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 2, "tp_merge_chunk_mb": 0.001}
    by_ours, by_stock = on_ranks(count, save_both_ways, tmp_path, flags | saving)[0]
    assert (by_ours > 0, by_stock) == ("tensor_parallel_degree" in flags, 0)
    files = sorted((tmp_path / "stock").rglob("*.safetensors*"))
    assert any("optimizer" in file.name for file in files)
    assert any("master" in file.name for file in files) == ("fp16_opt_level" in flags)
    for theirs in files:
        mine = tmp_path / "ours" / theirs.relative_to(tmp_path / "stock")
        if theirs.suffix == ".json":
            assert json.loads(mine.read_text()) == json.loads(theirs.read_text())
        else:
            as_bytes = [
                {key: (array.shape, array.dtype, array.tobytes()) for key, array in load_file(path).items()}
                for path in (mine, theirs)
            ]
            assert as_bytes[0] == as_bytes[1], theirs.name


@pytest.mark.parametrize("half", [{}, O2 | {"bf16": True}], ids=["fp32", "bf16"])
def test_save_model_merges_into_a_file_that_paddle_loads(half, tmp_path):
    flags = TENSOR | GROUPED | half | {"unified_checkpoint": False, "tp_merge_chunk_mb": 0.001}
    assert on_ranks(2, save_both_ways, tmp_path, flags)[0][0] > 0
    ours, stock = (saved_weights(tmp_path / name) for name in ("ours", "stock"))
    assert {name: w.tobytes() for name, w in ours.items()} == {name: w.tobytes() for name, w in stock.items()}
    assert_close(*(weights(load_pretrained(tmp_path / name)[0]) for name in ("ours", "stock")), tolerance=0)


def save_without_host_memory(folder, flags):
    def fail(*_):
        return np.empty(1 << 60, "uint8")

    with replaced(merge, "np", Overlay(np, empty=fail) if distributed.get_rank() == 0 else np):
        try:
            job.train(folder, save_strategy="steps", save_steps=2, **flags)
        except MemoryError as error:
            return str(error)


@pytest.mark.parametrize(
    ("count", "flags"),
    [(2, TENSOR | {"entry": "callback"}), (2, TENSOR | {"asp": False}), (4, split_param())],
    ids=str,
)
def test_a_failed_host_allocation_ends_every_rank(count, flags, tmp_path):
    for message in on_ranks(count, save_without_host_memory, tmp_path, flags):
        assert "free to merge a tensor" in message
    assert not list(tmp_path.glob("checkpoint-*"))


def stock_merge_of_a_bias():
    from paddlenlp.trainer.unified_checkpoint.utils import merge_large_tensor_parallel

    enable_cpu_parallel()
    group = distributed.init_parallel_env()
    merge_large_tensor_parallel(paddle.ones([8]), group, ACTIONS["column"], 0, group.rank == 0)


def test_paddlenlps_own_fails_on_a_bias():
    with pytest.raises(RankError, match="Too many indices"):
        on_ranks(2, stock_merge_of_a_bias)


@pytest.mark.parametrize("budget", [0, -1, float("nan"), float("inf"), "much"])
def test_a_budget_that_is_none(budget, tmp_path):
    with pytest.raises(ASPError, match="tp_merge_chunk_mb"):
        ASPTrainingArguments(str(tmp_path), tp_merge_chunk_mb=budget)
