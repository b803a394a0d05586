import numpy as np
import paddle
import pytest

from paddlenlp_asp.tasks.divergence import divergence


@pytest.mark.parametrize("seed", range(8))
def test_value_and_gradient_are_autograds_for_any_chunks(seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr("paddlenlp_asp.runtime.tensors._MOST_VALUES", int(random.integers(1, 100)))
    shape = [*random.integers(1, 6, random.integers(1, 3)), random.integers(2, 20)]
    values, wanted = (np.float32(random.normal(0, 10, shape)) for _ in range(2))
    counted = paddle.to_tensor(random.random(shape[:-1]) < 0.8)
    ours, plain = (paddle.to_tensor(values, stop_gradient=False) for _ in range(2))

    loss = divergence(ours, paddle.to_tensor(wanted), counted)
    student, teacher = (
        scores - scores.exp().sum(-1, keepdim=True).log() for scores in (plain, paddle.to_tensor(wanted))
    )
    counts = counted.astype("float32")
    expected = ((teacher.exp() * (teacher - student)).sum(-1) * counts).sum() / counts.sum().clip(min=1)
    (3 * loss + 3 * expected).backward()
    assert float(loss) == pytest.approx(float(expected), rel=1e-5)
    np.testing.assert_allclose(ours.grad.numpy(), plain.grad.numpy(), atol=1e-5)


def test_it_avoids_paddles_log_softmax_which_is_quadratic_on_a_cpu(monkeypatch):
    monkeypatch.delattr(paddle._C_ops, "log_softmax")
    assert float(divergence(paddle.ones([2, 16000]), paddle.zeros([2, 16000]), None)) == pytest.approx(
        0, abs=1e-5
    )
