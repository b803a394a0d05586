import os

import numpy as np
import paddle
import pytest
from paddle import distributed as dist

from paddlenlp_asp import enable_cpu_parallel
from paddlenlp_asp.runtime.patching import patch
from paddlenlp_asp.runtime.tensors import pack, unpack
from tests.ranks import RankError, on_ranks


def given(rank):
    return np.arange(6, dtype="float32") + 8 * rank


def collectives(dtype, backend=True):
    if backend:
        enable_cpu_parallel()
    dist.init_parallel_env()
    rank = dist.get_rank()

    def mine():
        return paddle.to_tensor(given(rank)).astype(dtype)

    mean, scattered, exchanged, passed = mine(), mine()[:2].clone(), [], mine()
    dist.reduce_scatter(scattered, mine())
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    dist.alltoall(exchanged, list(paddle.to_tensor(given(rank).reshape(3, 2)).astype(dtype).unbind()))
    ring = [dist.P2POp(dist.isend, mine(), (rank + 1) % 3), dist.P2POp(dist.irecv, passed, (rank - 1) % 3)]
    dist.batch_isend_irecv(ring)
    return [
        tensor.astype("float32").numpy() for tensor in (mean, scattered, paddle.concat(exchanged), passed)
    ]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.slow
def test_collectives_on_three_ranks(dtype):
    everyone = np.stack([given(rank) for rank in range(3)])
    for rank, results in enumerate(on_ranks(3, collectives, dtype)):
        own = slice(2 * rank, 2 * rank + 2)
        expected = everyone.mean(0), everyone.sum(0)[own], everyone[:, own].ravel(), everyone[rank - 1]
        for result, value in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, value)


def without_the_backend():
    os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
    collectives("float32", backend=False)


def test_gloo_alone_cannot():
    with pytest.raises(RankError, match="does not support"):
        on_ranks(3, without_the_backend)


def test_a_patch_whose_target_has_gone_is_loud():
    with pytest.raises(RuntimeError, match=r"paddle\.no_such_name is gone"):
        patch(paddle, "no_such_name", None)


def die_on_rank_1(folder):
    (folder / str(os.getpid())).touch()
    enable_cpu_parallel()
    dist.init_parallel_env()
    if dist.get_rank() == 1:
        os._exit(1)
    os.read(os.pipe()[0], 1)


def test_a_dead_rank_leaves_no_process_behind(tmp_path):
    with pytest.raises(RankError):
        on_ranks(2, die_on_rank_1, tmp_path)
    for pid in tmp_path.iterdir():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid.name), 0)


@pytest.mark.parametrize("size", [1, 8, 13, 4096])
def test_packed_masks_come_back(size, code_path):
    flags = np.random.default_rng(size).random(size) < 0.5
    packed = pack(paddle.to_tensor(flags))
    assert packed.shape == [(size + 7) // 8]
    np.testing.assert_array_equal(unpack(packed, size).numpy(), flags)
