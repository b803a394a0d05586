"""The arithmetic of the calibrated methods, on matrices alone."""

from itertools import combinations

import numpy as np
import paddle
import pytest

from paddlenlp_asp import ASPError, check_sparsity, create_mask
from paddlenlp_asp.masks import Pattern
from paddlenlp_asp.pruning.calibration.batches import CalibrationBatch
from paddlenlp_asp.pruning.methods.reconstruct.admm import admm
from paddlenlp_asp.pruning.methods.reconstruct.spectrum import Spectrum
from paddlenlp_asp.pruning.methods.reconstruct.variation import varied_copies
from paddlenlp_asp.pruning.methods.sparsegpt import inverse_factor, sparsegpt
from paddlenlp_asp.pruning.methods.wanda import wanda

TWO_FOUR = Pattern(2, 4)


def problem(seed, inputs=72, outputs=24, rows=400):
    """Correlated inputs of unequal size. 72 of them span three of SparseGPT's panels."""
    random = np.random.default_rng(seed)
    mixing = np.eye(inputs) + random.normal(size=(inputs, 6)) @ random.normal(size=(6, inputs)) / 4
    data = random.normal(size=(rows, inputs)) @ mixing * random.lognormal(0, 0.5, inputs)
    return np.float32(random.normal(size=(inputs, outputs))), np.float32(data)


def solve(method, weight, data, pattern=TWO_FOUR):
    weight, hessian = map(paddle.to_tensor, (weight, data.T @ data))
    if method == "wanda":
        result = wanda(weight, paddle.to_tensor((data**2).sum(0)), pattern)
    elif method == "sparsegpt":
        result = sparsegpt(weight, inverse_factor(hessian), pattern)
    else:
        result = admm(weight, hessian, Spectrum.of(hessian), pattern)
    return result.numpy()


def test_wanda_keeps_the_largest_products_unchanged(code_path):
    weight, data = problem(0)
    scores = (abs(weight) * np.linalg.norm(data, axis=0)[:, None]).reshape(-1, 4, 24)
    keep = (scores >= np.sort(scores, 1)[:, 2:3]).reshape(weight.shape)
    np.testing.assert_array_equal(solve("wanda", weight, data), np.where(keep, weight, 0))


def test_sparsegpt_equals_optimal_brain_surgeon_input_by_input(code_path):
    weight, data = problem(1)
    hessian = np.float64(data.T @ data)
    hessian += 0.01 * np.diag(hessian).mean() * np.eye(72)
    inverses = [np.linalg.inv(hessian[row:, row:]) for row in range(72)]
    expected = np.float64(weight)
    for row, inverse in enumerate(inverses):
        if row % 4 == 0:
            costs = np.stack([expected[at] ** 2 / inverses[at][0, 0] for at in range(row, row + 4)])
            pruned = costs < np.sort(costs, 0)[2]
        expected[row:] -= np.outer(inverse[0] / inverse[0, 0], expected[row] * pruned[row % 4])
    np.testing.assert_allclose(solve("sparsegpt", weight, data), expected, atol=2e-3)


def test_sparsegpt_damps_more_when_rounding_left_the_gram_matrix_indefinite(code_path):
    hessian = np.float32([[1, 1.05], [1.05, 1]])
    factor = inverse_factor(paddle.to_tensor(hessian)).numpy()
    np.testing.assert_allclose(factor.T @ factor, np.linalg.inv(hessian + 0.1 * np.eye(2)), rtol=1e-4)
    with pytest.raises(ASPError, match="cannot factorise"):
        inverse_factor(paddle.to_tensor(np.float32([[1, 3], [3, 1]])))


@pytest.mark.parametrize("seed", range(4))
def test_each_method_leaves_less_error_than_the_one_before(seed, code_path):
    weight, data = problem(seed)
    results = [
        weight * create_mask(weight),
        *(solve(method, weight, data) for method in ("wanda", "sparsegpt", "admm")),
    ]
    errors = [np.square(data @ (result - weight)).sum() for result in results]
    assert all(later < earlier for earlier, later in combinations(errors, 2))


@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "admm"])
@pytest.mark.parametrize(
    "pattern", [Pattern(1, 4), Pattern(3, 8), Pattern(2, 3), Pattern(2, 4, "mask_2d_best")]
)
def test_any_pattern(method, pattern):
    result = solve(method, *problem(2), pattern)
    assert check_sparsity(result, str(pattern), pattern.algo)
    assert np.count_nonzero(result) == result.size * pattern.n // pattern.m
    assert not np.signbit(result[result == 0]).any()


@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "admm"])
@pytest.mark.parametrize("flaw", ["dead channels", "one row", "all zero", "a huge token", "tiny"])
def test_poor_data_gives_finite_weights(method, flaw, code_path):
    weight, data = problem(3)
    data = {
        "dead channels": data * (np.arange(72) % 9 > 4),
        "one row": data[:1],
        "all zero": data * 0,
        "a huge token": np.concatenate([data, data[:1] * 1e4]),
        "tiny": data * np.float32(1e-8),
    }[flaw]
    result = solve(method, weight, data)
    assert check_sparsity(result) and np.count_nonzero(result) == result.size // 2
    assert abs(result).max() < 100 * abs(weight).max()


@pytest.mark.parametrize("seed", range(3))
def test_varied_copies_rename_rare_tokens_and_repeat_passages(seed):
    random = np.random.default_rng(seed)
    rows = np.where(random.random((4, 1, 512)) < 0.3, 7, random.integers(10, 50000, (4, 1, 512)))
    batches = [
        CalibrationBatch((), {"input_ids": paddle.to_tensor(ids), "use_cache": False}, None) for ids in rows
    ]
    copies = varied_copies(batches)
    assert [batch.is_varied for batch in copies] == [True, True] and copies[0].kwargs["use_cache"] is False
    for copy, again, (own,) in zip(copies, varied_copies(batches), rows[::3], strict=True):
        (ids,) = copy.kwargs["input_ids"].numpy()
        np.testing.assert_array_equal(again.kwargs["input_ids"].numpy()[0], ids)
        assert (ids[[0, -1]] == own[[0, -1]]).all() and ids.max() <= rows.max()
        assert 0.2 < (ids == 7).mean() < 0.4 and 0.15 < 1 - np.isin(ids, own).mean() < 0.4
        assert len(set(ids)) < 0.92 * len(set(own))
    np.testing.assert_array_equal([batch.kwargs["input_ids"].numpy() for batch in batches], rows)


@pytest.mark.parametrize("seed", range(3))
def test_levelling_shrinks_only_the_dominant_directions_of_a_gradient(seed):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(512, 32)) + 5 * random.normal(size=(512, 7)) @ random.normal(size=(7, 32))
    scales = np.linalg.norm(inputs, axis=0)[:, None]
    values, vectors = np.linalg.eigh(inputs.T @ inputs / scales / scales.T)
    rows = paddle.to_tensor(inputs, "float32")
    gradient = paddle.to_tensor(vectors * scales, "float32")
    for spectrum in (Spectrum.of(rows.T @ rows), Spectrum.strongest_in(rows)):
        levelled = spectrum.leveller().levelled(gradient).numpy()
        np.testing.assert_allclose(spectrum.leveller().levelled(gradient.T, axis=1).T, levelled, atol=1e-4)
        lengths = np.linalg.norm(levelled / scales, axis=0)
        np.testing.assert_allclose(lengths, np.minimum((values[-8] + 0.25) / (values + 0.25), 1), atol=0.01)


@pytest.mark.parametrize("seed", range(30))
def test_admm_beats_wanda_whatever_the_rank_and_the_spectrum(seed):
    random = np.random.default_rng(seed)
    inputs = 4 * int(random.choice([2, 6, 40, 100]))
    rank = int(random.integers(2, inputs))
    strengths = np.arange(1, rank + 1) ** -random.uniform(0, 1)
    data = np.float32(random.normal(size=(2 * rank, rank)) * strengths @ random.normal(size=(rank, inputs)))
    weight = np.float32(random.normal(size=(inputs, 32)))
    errors = [np.square(data @ (solve(method, weight, data) - weight)).sum() for method in ("admm", "wanda")]
    assert errors[0] < 0.8 * errors[1]
