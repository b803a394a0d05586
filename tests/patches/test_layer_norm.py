import numpy as np
import paddle
import pytest
from paddle import nn

from paddlenlp_asp.patches.kernels import fix_frozen_layer_norm


def input_gradient(apply, values, upstream):
    inputs = paddle.to_tensor(values, stop_gradient=False)
    apply(inputs).backward(paddle.to_tensor(upstream))
    return inputs.grad.numpy()


@pytest.mark.parametrize("seed", range(2))
def test_the_gradient_through_a_frozen_norm_is_that_of_its_formula(seed):
    values, upstream = np.float32(np.random.default_rng(seed).normal(size=(2, 3, 5, 16)))
    layer = nn.LayerNorm(16)
    layer.weight.set_value(values[0, 0])
    layer.weight.stop_gradient = layer.bias.stop_gradient = True

    def formula(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * layer.weight

    expected = input_gradient(formula, values, upstream)
    stock = input_gradient(
        lambda x: nn.functional.layer_norm(x, 16, layer.weight, layer.bias), values, upstream
    )
    assert abs(stock - expected).max() > 1
    fix_frozen_layer_norm()
    np.testing.assert_allclose(input_gradient(layer, values, upstream), expected, atol=1e-4)
    assert layer.weight.grad is None
