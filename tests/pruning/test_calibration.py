"""`prune_model` with a calibrated method, on full models."""

import weakref

import numpy as np
import paddle
import pytest
from paddle import nn
from paddlenlp import transformers
from paddlenlp.transformers.model_utils import dtype_guard

from paddlenlp_asp import ASPError, decorate, prune_model
from paddlenlp_asp.pruning.calibration import hessian, pipeline
from paddlenlp_asp.pruning.calibration.batches import read_batches
from paddlenlp_asp.pruning.methods import reconstruct
from tests.support import SIZES, assert_same, bert, fresh_names, is_2_4, linears, llama, weights

METHODS = ["wanda", "sparsegpt", "reconstruct"]
IDS = np.random.default_rng(0).integers(1, 32, (12, 12))


def causal(family, **config):
    fresh_names(0)
    config = getattr(transformers, f"{family}Config")(**SIZES, initializer_range=0.2, **config)
    return getattr(transformers, f"{family}ForCausalLM")(config)


class Tangle(nn.Layer):
    """No list of blocks, one layer used twice, one never, and a convolution."""

    def __init__(self):
        super().__init__()
        fresh_names(0)
        self.a_proj, self.b_proj, self.c_proj, self.spare = (nn.Linear(12, 12) for _ in range(4))
        self.conv = nn.Conv1D(12, 12, 1)

    def forward(self, x):
        mixed = self.a_proj(x).tanh() + self.b_proj(x)
        return self.c_proj(self.c_proj(self.conv(mixed.unsqueeze(2)).squeeze(2)).tanh())


MODELS = {
    "llama": llama,
    "bert": lambda: bert(use_cache=True),
    "qwen2": lambda: causal("Qwen2", num_key_value_heads=1),
    "gpt": lambda: causal("GPT"),
}


def predict(model, inputs=IDS):
    model.eval()
    output = model(paddle.to_tensor(inputs))
    return (output[0] if isinstance(output, tuple) else output).numpy()


def pruned(model, method, calibration, **settings):
    prune_model(model, method=method, calibration=calibration, **settings)
    return weights(model)


@pytest.mark.parametrize("family", MODELS)
def test_better_methods_stay_nearer_the_dense_model(family, log):
    errors = {}
    for method in ["magnitude", *METHODS]:
        model = MODELS[family]()
        before, dense = weights(model), predict(model)
        model.train()
        after = pruned(model, method, None if method == "magnitude" else [{"input_ids": IDS, "labels": IDS}])
        assert all(layer.training for layer in model.sublayers())
        assert all(weight.grad is None for weight in model.parameters())
        assert all(map(is_2_4, linears(after).values()))
        assert {name for name in after if (after[name] != before[name]).any()} == linears(after).keys()
        errors[method] = np.square(predict(model) - dense).mean()
    assert errors["reconstruct"] < errors["sparsegpt"] < errors["magnitude"] != errors["wanda"]
    assert "by magnitude" not in log.text


def test_the_fit_lowers_the_error_that_admm_leaves(monkeypatch, code_path):
    def error():
        model = llama()
        dense = predict(model)
        pruned(model, "reconstruct", IDS)
        return np.square(predict(model) - dense).mean()

    fitted = error()
    monkeypatch.setattr(reconstruct, "fit_block", lambda *_: None)
    assert fitted < 0.9 * error()


@pytest.mark.parametrize("family", MODELS)
def test_one_blocks_statistics_at_a_time_and_one_for_each_input(family, monkeypatch):
    alive, sizes, take = weakref.WeakSet(), [], hessian.HessianAccumulator.take

    def noting(self):
        alive.add(self)
        sizes.append(sum(len(accumulator._sums) for accumulator in alive))
        return take(self)

    monkeypatch.setattr(hessian.HessianAccumulator, "take", noting)
    pruned(MODELS[family](), "sparsegpt", IDS)
    assert sizes == [4, 4]


def test_a_block_is_calibrated_on_the_output_of_the_pruned_ones():
    model, inputs = llama(), []
    layer = model.llama.layers[1].self_attn.q_proj
    dense = layer.weight.numpy()
    pruned(model, "wanda", IDS)
    layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0].numpy().reshape(-1, 16)))
    predict(model)
    scores = (abs(dense) * np.linalg.norm(inputs[0], axis=0)[:, None]).reshape(-1, 4, 16)
    np.testing.assert_array_equal(
        layer.weight.numpy() != 0, (scores >= np.sort(scores, 1)[:, 2:3]).reshape(16, 16)
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("make", [llama, bert])
def test_what_stands_in_the_padding_changes_nothing(method, make):
    mask = np.int64(np.arange(12) < np.arange(4, 10)[:, None])
    first, second = (
        pruned(make(), method, [{"input_ids": np.where(mask, IDS[:6], filler), "attention_mask": mask}])
        for filler in (5, 9)
    )
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=1e-4, err_msg=name)


def test_padding_is_known_by_its_id_too():
    padded = np.pad(IDS[:, :8], [(0, 0), (0, 4)])
    first, second = (pruned(bert(), "sparsegpt", [batch]) for batch in (padded, IDS[:, :8]))
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=1e-3, err_msg=name)


@pytest.mark.parametrize(
    "form",
    [
        lambda: paddle.to_tensor(IDS),
        lambda: IDS.tolist(),
        lambda: {"input_ids": IDS.tolist()},
        lambda: ({"input_ids": row, "labels": 1} for row in IDS),
        lambda: [(paddle.to_tensor(IDS[:5]),), (IDS[5:],)],
        lambda: paddle.io.TensorDataset([paddle.to_tensor(IDS)]),
    ],
)
def test_every_form_of_calibration_reads_alike(form):
    assert_same(pruned(llama(), "wanda", form()), pruned(llama(), "wanda", IDS))


@pytest.mark.parametrize("method", METHODS)
def test_a_model_without_blocks(method, log):
    features = np.float32(np.random.default_rng(0).lognormal(size=(200, 12)) * np.arange(1, 13) / 9)
    model, plain = Tangle(), Tangle()
    dense = predict(model, features)
    after, by_magnitude = pruned(model, method, features), pruned(plain, "magnitude", None)
    assert all(is_2_4(after[f"{name}.weight"]) for name in ("a_proj", "b_proj", "c_proj", "spare"))
    assert (
        np.square(predict(model, features) - dense).mean()
        < np.square(predict(plain, features) - dense).mean()
    )
    assert "Pruning spare.weight, conv.weight by magnitude" in log.text
    np.testing.assert_array_equal(after["conv.weight"], by_magnitude["conv.weight"])


def test_layers_outside_blocks_share_a_pass_within_a_budget(monkeypatch):
    model, passes = Tangle(), []
    model.register_forward_pre_hook(lambda *_: passes.append(1))
    monkeypatch.setattr(pipeline, "_LOOSE_VALUES", 2 * 12**2)
    pruned(model, "wanda", [np.ones((3, 12), "float32")])
    # The trace, then three groups in two shares.
    assert len(passes) == 3


@pytest.mark.parametrize("method", METHODS)
def test_a_sequential_model_from_a_loader_with_labels_then_trains_sparse(method):
    fresh_names(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    data = paddle.io.TensorDataset([paddle.randn([20, 8]), paddle.zeros([20])])
    before = pruned(model, method, paddle.io.DataLoader(data, batch_size=8))
    optimizer = decorate(paddle.optimizer.Adam(0.01, parameters=model.parameters()))
    model(paddle.randn([64, 8])).square().mean().backward()
    optimizer.step()
    for name in ("0.weight", "2.weight"):
        after = weights(model)[name]
        assert is_2_4(after)
        np.testing.assert_array_equal(after != 0, before[name] != 0)
        # A hidden unit whose outgoing weights are all pruned gets no gradient.
        assert (after != before[name])[after != 0].mean() > 0.8


@pytest.mark.parametrize("method", METHODS)
def test_two_tokens_an_included_head_and_a_second_call(method):
    model, settings = llama(), {"include": "lm_head.*", "exclude": "*.0.mlp.*"}
    before, after = weights(model), pruned(model, method, [[3, 4]], **settings)
    for name, weight in (linears(after) | {"lm_head": after["lm_head.weight"]}).items():
        assert (weight == before[name]).all() if ".0.mlp." in name else is_2_4(weight)
    assert_same(pruned(model, method, IDS, **settings), after)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "wanda"}, "wanda needs calibration"),
        ({"calibration": IDS}, "magnitude does not use calibration"),
        ({"method": "sparse_gpt"}, "Did you mean 'sparsegpt'"),
        ({"method": "wanda", "calibration": []}, "empty"),
        ({"method": "wanda", "calibration": 32}, "not int"),
        ({"method": "wanda", "calibration": ["some text"]}, "Tokenize text first"),
        ({"method": "wanda", "calibration": [{"input_ids": IDS, "attention_mask": IDS * 0}]}, "all padding"),
        ({"method": "wanda", "calibration": [{"input_ids": [[1, 2], [3]]}]}, "pad them"),
        ({"method": "wanda", "calibration": [{"ids": IDS}]}, "cannot run.*'ids'"),
        ({"method": "wanda", "calibration": [IDS, IDS + 99]}, "cannot run"),
        ({"recipe": "sr_ste"}, "needs a Trainer"),
        ({"distill": True}, "needs a Trainer"),
    ],
)
def test_bad_input_changes_nothing(settings, message):
    model = llama()
    before = weights(model)
    with pytest.raises(ASPError, match=message):
        prune_model(model, **settings)
    assert_same(weights(model), before)
    assert model.llama.layers[0].mlp.up_proj.weight is model.state_dict()["llama.layers.0.mlp.up_proj.weight"]


def test_both_logits_of_question_answering():
    fresh_names(0)
    model = transformers.BertForQuestionAnswering(transformers.BertConfig(**SIZES))
    assert all(map(is_2_4, linears(pruned(model, "reconstruct", [IDS[:2]])).values()))


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.blocks, self.lstm = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.LSTM(8, 4, 2, dropout=0.5)

    def forward(self, x):
        return self.lstm(self.blocks(x))[0]


SEQUENCES = [np.random.default_rng(0).normal(size=(2, 5, 8))]


def test_blocks_before_a_recurrent_layer():
    model = Recurrent()
    assert is_2_4(pruned(model, "reconstruct", SEQUENCES)["blocks.0.weight"])
    assert all(weight.grad is None and not weight.stop_gradient for weight in model.parameters())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_model_that_fails_backward_or_forward_gets_the_general_error(dtype):
    """A recurrent layer has no backward pass in evaluation mode, and features are read as float32."""
    with dtype_guard(dtype):
        model = nn.Sequential(Recurrent())
    before = weights(model)
    with pytest.raises(ASPError, match="cannot run on a calibration batch"):
        pruned(model, "reconstruct", SEQUENCES)
    assert_same(weights(model), before)


def test_padding_of_multiple_choice_and_of_a_wrapped_model():
    ids = np.pad(IDS[:4, :3], [(0, 0), (0, 2)])
    choices = {"input_ids": ids.reshape(2, 2, 5), "attention_mask": np.sign(ids).reshape(2, 2, 5)}
    for model, batch in [(bert(), choices), (nn.Sequential(bert()), {"input_ids": ids})]:
        assert read_batches(model, [batch])[0].real.tolist() == np.sign(batch["input_ids"]).tolist()


def test_nan_activations_are_rejected():
    with pytest.raises(ASPError, match="NaN or infinite inputs to a_proj"):
        pruned(Tangle(), "sparsegpt", np.full((4, 12), np.nan))
