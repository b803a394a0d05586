"""Calibration in the TF32 that a GPU uses, which a CPU shows by rounding the factors of each product."""

from contextlib import ExitStack, contextmanager

import numpy as np
import paddle
import pytest
from paddle import Tensor

from paddlenlp_asp.runtime.patching import wrapped
from tests.pruning.test_calibration import MODELS, predict, pruned

IDS = np.random.default_rng(0).integers(1, 32, (64, 12))


def rounded(tensor):
    """Keep ten bits after the point. The gradient passes unchanged."""
    if tensor.dtype != paddle.float32:
        return tensor
    bits = (tensor.numpy().view(np.uint32) + 0x1000) & 0xFFFFE000
    return tensor + (paddle.to_tensor(bits.view(np.float32)) - tensor.detach())


def product(multiply, x, weight, *args, **options):
    result = multiply(rounded(x), rounded(weight), *args, **options)
    if not result.stop_gradient:
        result.register_hook(rounded)
    return result


def added_product(add, total, left, right, **options):
    return add(total, rounded(left), rounded(right), **options)


@contextmanager
def in_tf32():
    with ExitStack() as stack:
        for owner, name in [(paddle, "matmul"), (Tensor, "matmul"), (Tensor, "__matmul__")]:
            stack.enter_context(wrapped(owner, name, product))
        stack.enter_context(wrapped(paddle.nn.functional, "linear", product))
        for name in ("addmm", "addmm_"):
            stack.enter_context(wrapped(Tensor, name, added_product))
        yield


@pytest.mark.parametrize("method", ["sparsegpt", "reconstruct"])
def test_a_model_that_is_calibrated_in_tf32_is_as_good(method):
    exact, rough = MODELS["llama"](), MODELS["llama"]()
    dense = predict(exact, IDS)
    pruned(exact, method, IDS)
    with in_tf32():
        pruned(rough, method, IDS)
    errors = [np.square(predict(model, IDS) - dense).mean() for model in (exact, rough)]
    assert errors[0] != errors[1] == pytest.approx(errors[0], rel=0.05)


def test_the_tensor_cores_are_on_while_a_model_is_calibrated_and_only_then():
    switch = paddle.base.core.get_cublas_switch
    model, seen = MODELS["llama"](), set()
    model.llama.layers[0].register_forward_pre_hook(lambda *_: seen.add(switch()))
    pruned(model, "wanda", IDS)
    assert seen == {True} and not switch()
