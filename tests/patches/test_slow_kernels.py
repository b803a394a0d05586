import numpy as np
import paddle
import pytest

from paddlenlp_asp.patches.slow_kernels import avoiding_slow_kernels
from tests.workflows.support import build


@pytest.mark.parametrize("name", ["BertForMaskedLM", "GPTForCausalLM", "LlamaForCausalLM"])
def test_the_quicker_kernels_give_the_same_logits_and_gradients(name):
    def results():
        model.clear_gradients()
        output = model(input_ids=ids, attention_mask=mask, return_dict=True).logits
        output.square().mean().backward()
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        return [tensor.numpy().copy() for tensor in (output, *gradients)]

    model = build(name)
    model.eval()
    ids = paddle.arange(5, 17).reshape([2, 6])
    mask = paddle.to_tensor([[1] * 6, [1] * 3 + [0] * 3])
    expected = results()
    with avoiding_slow_kernels():
        for found, wanted in zip(results(), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


def test_other_sums_products_and_powers_stay_and_the_methods_come_back():
    methods = paddle.Tensor.__add__, paddle.Tensor.__mul__, paddle.Tensor.pow
    small, large = np.float32(np.arange(6)).reshape(2, 1, 3, 1), np.ones((1, 4, 3, 5), "float32")
    with avoiding_slow_kernels():
        for left, right in ((small, large), (large, small)):
            np.testing.assert_array_equal(paddle.to_tensor(left) + paddle.to_tensor(right), left + right)
            np.testing.assert_array_equal(paddle.to_tensor(left) * paddle.to_tensor(right), left * right)
        np.testing.assert_array_equal(paddle.to_tensor(small).pow(3) + 1, small**3 + 1)
    assert (paddle.Tensor.__add__, paddle.Tensor.__mul__, paddle.Tensor.pow) == methods


@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_clipped_steps_of_adamw_stay_the_same(decay):
    def trained():
        paddle.seed(0)
        layer = paddle.nn.Linear(7, 5)
        layer.weight.optimize_attr["learning_rate"] = 0.3
        clip = paddle.nn.ClipGradByGlobalNorm(0.1)
        options = {"weight_decay": decay, "grad_clip": clip, "epsilon": 1e-3}
        optimizer = paddle.optimizer.AdamW(0.1, 0.7, 0.99, parameters=layer.parameters(), **options)
        for _ in range(4):
            (layer(paddle.randn([3, 7])) - 1).square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()
        return layer.weight.numpy()

    expected = trained()
    with avoiding_slow_kernels():
        np.testing.assert_allclose(trained(), expected, atol=1e-6)
