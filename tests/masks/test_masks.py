import itertools
import tracemalloc

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddlenlp_asp import ASPError, check_sparsity, create_mask
from paddlenlp_asp.masks import Pattern
from paddlenlp_asp.masks.arrays import NumpyOps, PaddleOps
from paddlenlp_asp.masks.weights import count_nonzero, is_finite, magnitude_mask, recovered_mask

ALGOS = ["mask_1d", "mask_2d_greedy", "mask_2d_best"]


def brute_1d(w, n, m):
    mask = np.zeros(w.shape, bool)
    for start, column in itertools.product(range(0, len(w), m), range(w.shape[1])):
        for row in sorted(range(start, start + m), key=lambda row: -abs(w[row, column]))[:n]:
            mask[row, column] = True
    return mask


def brute_greedy(block, n):
    mask = np.zeros(block.shape, bool)
    for row, column in sorted(np.ndindex(block.shape), key=lambda at: -abs(block[at])):
        mask[row, column] = mask[row].sum() < n and mask[:, column].sum() < n
    return mask


def brute_best(block, n):
    m = len(block)
    rows = [row for row in itertools.product([True, False], repeat=m) if sum(row) == n]
    masks = np.array(list(itertools.product(rows, repeat=m)))
    masks = masks[(masks.sum(1) == n).all(1)]
    return masks[(masks * abs(block.astype(float))).sum((1, 2)).argmax()]


def brute(w, n, m, algo):
    if algo == "mask_1d":
        return brute_1d(w, n, m)
    solve = brute_greedy if algo == "mask_2d_greedy" else brute_best
    return np.block(
        [[solve(w[r : r + m, c : c + m], n) for c in range(0, w.shape[1], m)] for r in range(0, len(w), m)]
    )


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("seed", range(12))
def test_equals_brute_force(algo, seed, code_path, monkeypatch):
    rng = np.random.default_rng(seed)
    m = int(rng.integers(2, 5)) if algo == "mask_2d_best" else [2, 3, 4, 4, 5, 8, 8, 16, 32][seed % 9]
    n = int(rng.integers(1, m))
    w = gaussian(m * rng.integers(1, 4), m * rng.integers(1, 4), seed=seed)
    if seed % 2:
        w = w.round()  # many ties and zeros
    if seed % 3 == 0:
        for ops in (NumpyOps, PaddleOps):
            monkeypatch.setattr(ops, "tile_size", 2 * m * m)
    expected = brute(w, n, m, algo)
    np.testing.assert_array_equal(create_mask(w, f"{n}:{m}", algo), expected)
    np.testing.assert_array_equal(create_mask(paddle.to_tensor(w), f"{n}:{m}", algo).numpy(), expected)
    assert check_sparsity(paddle.to_tensor(w * expected), f"{n}:{m}", algo)


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_dtypes_rank_by_value(dtype, algo, code_path):
    tensor = paddle.to_tensor(gaussian(16, 8)).astype(dtype)
    values = tensor.astype("float32").numpy()
    expected = brute(values, 2, 4, algo)
    mask = create_mask(tensor, mask_algo=algo)
    assert (mask.dtype, str(mask.place)) == (paddle.bool, str(tensor.place))
    np.testing.assert_array_equal(mask.numpy(), expected)
    np.testing.assert_array_equal(create_mask(tensor.numpy(), mask_algo=algo), expected)
    if dtype == "bfloat16":
        as_array = values.astype(ml_dtypes.bfloat16)
        np.testing.assert_array_equal(create_mask(as_array, mask_algo=algo), expected)
    assert check_sparsity(paddle.to_tensor(values * expected).astype(dtype), mask_algo=algo)
    assert not check_sparsity(tensor, mask_algo=algo)


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("kernel", [(3,), (3, 2), (2, 1, 2)])
def test_convolutions_group_input_channels(kernel, algo, code_path):
    w = gaussian(4, 8, *kernel)
    mask = create_mask(paddle.to_tensor(w), mask_algo=algo).numpy()
    for at in np.ndindex(kernel):
        np.testing.assert_array_equal(mask[(..., *at)].T, brute(w[(..., *at)].T, 2, 4, algo))
    assert check_sparsity(w * mask, mask_algo=algo)


def test_strided_input_and_vectors():
    w = gaussian(12, 8)
    np.testing.assert_array_equal(create_mask(w.T), brute_1d(w.T, 2, 4))
    np.testing.assert_array_equal(create_mask(paddle.to_tensor(w).T).numpy(), brute_1d(w.T, 2, 4))
    assert create_mask([1.0, -3.0, 2.0, 0.5]).tolist() == [False, True, True, False]


def test_check_is_strict(code_path):
    def check(w, **options):
        return check_sparsity(paddle.to_tensor(w), **options)

    columns_only = np.zeros((4, 4), np.float32)
    columns_only[:2] = 1
    assert check(columns_only) is True
    assert check(columns_only.T.copy()) is False
    assert not check(columns_only, mask_algo="mask_2d_best")
    assert not check(columns_only.T.copy(), mask_algo="mask_2d_greedy")
    assert not check(columns_only, pattern="1:4")
    for intruder in (1e-30, np.nan):
        columns_only[3, 3] = intruder
        assert not check(columns_only)
    assert not check(np.zeros((6, 4), np.float32))


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("axis", [0, 1])
def test_mask_is_recovered_even_where_kept_weights_are_zero(algo, axis, code_path):
    pattern, w = Pattern.parse("2:4", algo), gaussian(32, 16)
    mask = magnitude_mask(w, pattern, axis)
    saved = np.where(mask, np.where(gaussian(32, 16, seed=1) > 0, w, -0.0), 0.0).astype(np.float32)
    np.testing.assert_array_equal(recovered_mask(paddle.to_tensor(saved), pattern, axis).numpy(), mask)


def test_counting_and_finiteness(code_path):
    w = paddle.to_tensor([0.0, -0.0, 2.0, -1.0]).astype("bfloat16")
    assert int(count_nonzero(w)) == 2
    assert is_finite(w)
    assert not is_finite(paddle.to_tensor([1.0, float("-inf")]))


@pytest.mark.parametrize("algo", ALGOS)
def test_working_memory_is_bounded(algo):
    w = np.tile(gaussian(64, 4096), (192, 1))
    tracemalloc.start()
    create_mask(w, mask_algo=algo)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < w.size + 128 * 2**20 < w.nbytes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *[((gaussian(4, 4), text), "Unknown pattern") for text in ("2-4", "4:4", "0:4", "4:2", "", None)],
        ((gaussian(64, 4), "2:64"), "up to 32"),
        ((gaussian(8, 8), "4:8", "mask_2d_best"), "mask_2d_greedy"),
        ((gaussian(4, 4), "2:4", "mask1d"), "Did you mean 'mask_1d'"),
        ((gaussian(6, 4),), "input size 6"),
        ((gaussian(4, 6), "2:4", "mask_2d_best"), "output size 6"),
        ((np.float32(1),), "dimensions"),
        ((np.array(list("abcd")),), "real numbers"),
        ((np.array([1, 2, np.nan, 4]),), "NaN"),
        ((paddle.to_tensor([1, 2, np.inf, 4]),), "infinite"),
    ],
)
def test_bad_input(arguments, message, code_path):
    with pytest.raises(ASPError, match=message):
        create_mask(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_gpu_gives_the_cpu_mask(dtype, algo):
    tensor = paddle.to_tensor(gaussian(256, 128).round(1), place=paddle.CUDAPlace(0)).astype(dtype)
    mask = create_mask(tensor, mask_algo=algo)
    assert mask.place.is_gpu_place()
    np.testing.assert_array_equal(mask.numpy(), create_mask(tensor.numpy(), mask_algo=algo))
