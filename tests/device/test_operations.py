"""Single operations on the device: what they copy, how much they hold, and which kernels they choose."""

import ast

import numpy as np
import paddle
import pytest
from paddle.nn.functional import sdpa

from paddlenlp_asp import create_mask, prune_model
from paddlenlp_asp.masks import Pattern
from paddlenlp_asp.masks.arrays import operands, to_host
from paddlenlp_asp.masks.weights import _tiles
from paddlenlp_asp.pruning.methods.sparsegpt import inverse_factor, sparsegpt
from paddlenlp_asp.runtime.patching import wrap
from paddlenlp_asp.tasks.divergence import divergence
from tests.device.meter import cost_of
from tests.device.ranks import on_devices
from tests.integrations import test_causal_mask as causal
from tests.pruning.test_methods import problem
from tests.ranks import on_ranks
from tests.support import ROOT, llama, trainer_for

pytestmark = pytest.mark.device


def on_a_device(function, *args):
    return on_devices(1, function, *args)[0]


def copy_views():
    values = np.arange(64 * 64, dtype="float32").reshape(64, 64)
    buffer, random = paddle.to_tensor(values), np.random.default_rng(0)
    for _ in range(30):
        index = tuple(slice(start, start + random.integers(1, 9)) for start in random.integers(0, 56, 2))
        index = index[: random.integers(1, 3)]
        view, copied = buffer[index], []
        assert cost_of(lambda: copied.append(to_host(view))).host_bytes == values[index].nbytes  # noqa: B023
        np.testing.assert_array_equal(copied[0], values[index])
    return cost_of(buffer[:1].numpy).host_bytes


def test_to_host_copies_a_view_where_numpy_copies_its_full_buffer():
    assert on_a_device(copy_views) == 64 * 64 * 4


def test_nothing_else_brings_a_tensor_to_the_host():
    calls = {
        path.name
        for path in (ROOT / "paddlenlp_asp").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("numpy", "cpu")
    }
    assert calls == {"arrays.py"}


def masks_of(values, dtype):
    tensor = paddle.to_tensor(values).astype(dtype)
    masks = {
        algo: create_mask(tensor, mask_algo=algo) for algo in ("mask_1d", "mask_2d_greedy", "mask_2d_best")
    }
    assert all(mask.place.is_custom_place() for mask in masks.values())
    return to_host(tensor), {algo: to_host(mask) for algo, mask in masks.items()}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_masks_are_the_hosts_ties_included(dtype):
    rounded, masks = on_a_device(
        masks_of, np.float32(np.random.default_rng(0).normal(size=(256, 128)).round(1)), dtype
    )
    for algo, mask in masks.items():
        np.testing.assert_array_equal(mask, create_mask(rounded, mask_algo=algo))


def tiles_of_llama_3s_largest_weight():
    return len(list(_tiles([4096, 14336], 4, operands(paddle.ones([1]))[1].tile_size)))


def test_a_large_weight_takes_few_tiles_since_each_costs_python_time():
    assert on_a_device(tiles_of_llama_3s_largest_weight) <= 4


def sparsegpt_costs(inputs):
    def reject(*_):
        raise AssertionError("On a GPU this is cuBLAS's routine for small matrices.")

    def in_float64(cholesky, matrix):
        assert matrix.dtype == paddle.float64
        return cholesky(matrix)

    wrap(paddle.linalg, "inv", reject)
    wrap(paddle.linalg, "cholesky", in_float64)
    weight, data = map(paddle.to_tensor, problem(0, inputs))
    return cost_of(lambda: sparsegpt(weight, inverse_factor(data.T @ data), Pattern(2, 4))).host_copies


def test_sparsegpt_makes_no_copy_per_row():
    assert on_a_device(sparsegpt_costs, 16) == on_a_device(sparsegpt_costs, 256) < 4


def divergence_cost():
    logits, wanted = (paddle.randn([2, 128, 8192]).astype("bfloat16") for _ in range(2))
    logits.stop_gradient = False
    cost = cost_of(lambda: divergence(logits, wanted, None).backward())
    return cost.peak / (4 * 2 * 128 * 8192), cost.host_copies


def test_distillation_holds_about_one_logits_tensor_more():
    in_fp32_tensors, copies = on_a_device(divergence_cost)
    assert in_fp32_tensors < 1.1 and not copies


def reconstruct_cost(vocabulary):
    model = llama(vocab_size=vocabulary, max_position_embeddings=128)
    batches = list(np.random.default_rng(0).integers(1, 32, (16, 1, 128)))
    return cost_of(lambda: prune_model(model, method="reconstruct", calibration=batches))


def test_reconstruct_holds_the_logits_of_one_batch_at_most():
    small, large = on_a_device(reconstruct_cost, 32), on_a_device(reconstruct_cost, 8192)
    assert large.peak - small.peak < 1.1 * 128 * 8192 * 4


def flash_logits(build, kind, folder):
    def check_choice(select, parameters):
        has_mask = parameters.attn_mask_shape is not None
        assert has_mask == (kind in ("left", "packed")) != parameters.is_causal
        assert not (has_mask and sdpa.SDPBackend.EFFICIENT_ATTENTION in sdpa._get_enabled_backends())
        checked.append(kind)
        return select(parameters)

    checked, model = [], build()
    causal.IDS = paddle.to_tensor(causal.IDS.numpy())
    expected = causal.logits(model, kind)
    model.config.use_flash_attention = True
    trainer_for(model, folder, classes=causal.ASP)
    wrap(sdpa, "select_sdp_for_sdpa", check_choice)
    np.testing.assert_allclose(causal.logits(model, kind), expected, atol=1e-5)
    return checked


@pytest.mark.parametrize("build", [llama, causal.qwen2])
@pytest.mark.parametrize("kind", ["none", "left", "packed"])
def test_flash_attention_keeps_a_mask(build, kind, tmp_path):
    """The fast kernels need CUDA. This checks what they would be asked, and the plain kernel's result."""
    assert on_a_device(flash_logits, build, kind, tmp_path)


def logits_with_a_mask_that_is_not_causal(folder):
    """The stock attention adds the causal triangle to a 3-D mask only in the flash kernel."""
    ids, documents = paddle.to_tensor(causal.IDS.numpy()), causal.DOCUMENT[:, None] == causal.DOCUMENT
    model = trainer_for(llama(use_flash_attention=True), folder, classes=causal.ASP).model
    found = model(ids, attention_mask=paddle.to_tensor(np.stack([documents] * 2)))[0]
    return to_host(found), to_host(llama()(ids, attention_mask=paddle.to_tensor(causal.MASKS["packed"]))[0])


def test_flash_attention_stays_causal_under_any_mask(tmp_path):
    np.testing.assert_allclose(*on_a_device(logits_with_a_mask_that_is_not_causal, tmp_path), atol=1e-5)


def stock_flash_error():
    flash = llama(use_flash_attention=True)
    return abs(causal.logits(flash, "left") - causal.logits(llama(), "left")).max()


def test_stock_flash_attention_drops_it():
    assert on_ranks(1, stock_flash_error)[0] > 0.1
