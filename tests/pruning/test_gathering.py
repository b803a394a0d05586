"""Calibration gathers the rows of real tokens, all of them, whatever the model does with its blocks."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddlenlp import transformers

from paddlenlp_asp import ASPCallback, prune_model
from paddlenlp_asp.pruning.calibration.hessian import HessianAccumulator
from tests.support import SIZES, assert_same, bert, fresh_names, is_2_4, llama, trainer_for, weights

METHODS = ["wanda", "sparsegpt", "reconstruct"]
T5 = {
    "vocab_size": 32,
    "d_model": 16,
    "d_kv": 8,
    "d_ff": 16,
    "num_layers": 2,
    "num_heads": 2,
    "bos_token_id": 0,
}


def tiny(name, **config):
    fresh_names(0)
    cls = getattr(transformers, name)
    return cls(cls.config_class(**config))


class SequenceFirst(nn.Layer):
    def __init__(self):
        super().__init__()
        fresh_names(0)
        self.embed = nn.Embedding(32, 8)
        self.blocks = nn.LayerList([nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)])

    def forward(self, input_ids, attention_mask):
        states = self.embed(input_ids).transpose([1, 0, 2])
        for block in self.blocks:
            states = block(states)
        return states


class FixedLength(SequenceFirst):
    def forward(self, input_ids, attention_mask):
        assert input_ids.shape[1] == 6
        return super().forward(input_ids, attention_mask)


class Routed(SequenceFirst):
    def forward(self, input_ids, attention_mask):
        states, choice = self.embed(input_ids.flatten()), input_ids.flatten() % 2
        rows = (paddle.gather(states, paddle.nonzero(choice == index).flatten()) for index in range(2))
        return paddle.concat([expert(part) for expert, part in zip(self.blocks, rows, strict=True)])


MODELS = {
    "llama": llama,
    "bert": bert,
    "sequence first": SequenceFirst,
    "fixed length": FixedLength,
    "chatglm": lambda: tiny(
        "ChatGLMv2ForCausalLM", **SIZES, ffn_hidden_size=16, kv_channels=8, max_sequence_length=16
    ),
    "experts": Routed,
    "t5": lambda: tiny("T5ForConditionalGeneration", **T5),
}


def padded_batches(kind, seed, order_seed):
    """The same six samples, with other padding and in another order for each `order_seed`."""
    random, other = np.random.default_rng(seed), np.random.default_rng(order_seed)
    ids, labels = random.integers(3, 32, (2, 6, 6))
    mask, decoder_mask = np.int64(np.arange(6) < random.integers(2, 7, (2, 6, 1)))
    data = {"input_ids": np.where(mask, ids, other.integers(3, 32, (6, 6))), "attention_mask": mask}
    if kind == "t5":
        data["labels"] = np.where(decoder_mask, labels, -100)
    order, cut = other.permutation(6), other.integers(1, 6)
    return [{name: values[rows] for name, values in data.items()} for rows in (order[:cut], order[cut:])]


@pytest.fixture
def gathered(monkeypatch):
    """Returns a function that prunes by wanda, and gives each layer's sums of squared inputs."""

    def prune(model, batches):
        found, take = {}, HessianAccumulator.take

        def noting(self):
            for group, total in take(self):
                found[group[0].name] = total.numpy()
                yield group, total

        with monkeypatch.context() as patch:
            patch.setattr(HessianAccumulator, "take", noting)
            prune_model(model, method="wanda", calibration=batches)
        return found

    return prune


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", MODELS)
def test_padding_and_order_do_not_change_what_is_gathered(kind, seed, gathered):
    first, second = (gathered(MODELS[kind](), padded_batches(kind, seed, order)) for order in (1, 2))
    assert first and first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("kind", ["llama", "t5", "experts"])
def test_nor_do_they_change_the_weights_that_reconstruct_gives(kind):
    models = [MODELS[kind](), MODELS[kind]()]
    for order, model in enumerate(models):
        prune_model(model, method="reconstruct", calibration=padded_batches(kind, 0, order))
    assert_same(*map(weights, models))


@pytest.mark.parametrize("make", [SequenceFirst, FixedLength])
def test_every_real_token_is_gathered(make, gathered):
    model, batches = make(), padded_batches("", 0, 0)
    ids = np.concatenate([batch["input_ids"][batch["attention_mask"] > 0] for batch in batches])
    wanted = np.square(model.embed.weight.numpy()[ids]).sum(0)
    np.testing.assert_allclose(gathered(model, batches)["blocks.0.0.weight"], wanted, rtol=1e-5)


def test_a_decoder_has_its_own_padding(gathered):
    batches = padded_batches("t5", 0, 0)
    model, rows = MODELS["t5"](), []
    model.t5.decoder.block[0].layer[0].SelfAttention.q.register_forward_pre_hook(
        lambda _, x: rows.append(x[0])
    )
    model.eval()
    for batch in batches:
        model(**{name: paddle.to_tensor(values) for name, values in batch.items()})
    wanted = sum(
        np.square(x.numpy()[batch["labels"] > 0]).sum(0) for x, batch in zip(rows, batches, strict=True)
    )
    found = gathered(MODELS["t5"](), batches)["t5.decoder.block.0.layer.0.SelfAttention.q.weight"]
    np.testing.assert_allclose(found, wanted, rtol=1e-4)


class Block(nn.Layer):
    def __init__(self, shared=None):
        super().__init__()
        self.own, self.other = nn.Linear(8, 8), shared or nn.Linear(8, 8)

    def forward(self, x, scale):
        # The layers read the same tensor only when the scale is one.
        return (self.own(x) + self.other(x if scale == 1 else x * scale)).tanh()


class Stack(nn.Layer):
    """Its first batch, of two rows, does not show what it does with larger ones."""

    def __init__(self, quirk):
        super().__init__()
        fresh_names(0)
        shared = nn.Linear(8, 8) if quirk == "shares a layer" else None
        self.quirk, self.blocks = quirk, nn.LayerList([Block(shared) for _ in range(3)])

    def forward(self, x):
        quirk = self.quirk if len(x) > 2 else None
        for index, block in enumerate(self.blocks):
            if not (quirk == "skips a block" and index == 1):
                x = block(x, index + 2 if quirk == "varies its arguments" else 1)
        return self.blocks[0].other(x) if quirk == "reuses a layer" else x


@pytest.mark.parametrize(
    "quirk", ["varies its arguments", "skips a block", "shares a layer", "reuses a layer"]
)
def test_a_layer_is_calibrated_on_all_its_calls(quirk):
    """The layer is pruned alone, so it must see just what it sees in the dense model."""
    random = np.random.default_rng(0)
    batches = [np.float32(random.normal(size=(rows, 8)) * random.lognormal(size=8)) for rows in (2, 9, 9)]
    for index in range(3):
        model, seen = Stack(quirk), []
        layer = model.blocks[index].other
        name = next(name for name, weight in model.state_dict().items() if weight is layer.weight)
        handle = layer.register_forward_pre_hook(lambda _, x, seen=seen: seen.append(x[0].numpy()))
        for batch in batches:
            model(paddle.to_tensor(batch))
        handle.remove()
        alone = nn.Linear(8, 8)
        alone.weight.set_value(layer.weight)
        prune_model(alone, method="sparsegpt", calibration=seen)
        others = [key for key, weight in model.state_dict().items() if weight.ndim > 1]
        others = [key for key in others if model.state_dict()[key] is not layer.weight]
        assert prune_model(model, method="sparsegpt", calibration=batches, exclude=others).pruned == [name]
        np.testing.assert_allclose(layer.weight.numpy(), alone.weight.numpy(), atol=1e-3)


class Mixture(nn.Layer):
    def __init__(self):
        super().__init__()
        fresh_names(0)
        self.chooser, self.experts = nn.Linear(8, 3), nn.LayerList([nn.Linear(8, 8) for _ in range(3)])

    def forward(self, x):
        choice = (x[:, 0] > 0).astype("int64")
        rows = (paddle.gather(x, paddle.nonzero(choice == index).flatten()) for index in range(3))
        return paddle.concat([expert(part) for expert, part in zip(self.experts, rows, strict=True)])


@pytest.mark.parametrize("method", METHODS)
def test_an_expert_without_tokens_is_pruned_by_magnitude_and_a_router_not_at_all(method, log):
    model = Mixture()
    report = prune_model(model, method=method, calibration=np.random.default_rng(0).normal(size=(99, 8)))
    assert report.skipped == {"chooser.weight": "router"}
    assert all(is_2_4(expert.weight.numpy()) for expert in model.experts)
    assert "Pruning experts.2.weight by magnitude" in log.text


@pytest.mark.parametrize("method", METHODS)
def test_a_batch_with_positions_that_count_through_it_stays_together(method):
    model, batches = tiny("BertForPretraining", **SIZES), padded_batches("", 0, 0)
    batch = max(batches, key=lambda batch: len(batch["input_ids"])) | {"masked_positions": np.array([1, 13])}
    assert len(prune_model(model, method=method, calibration=[batch]).pruned) == 12


def test_t5_calibrates_on_data_that_has_only_labels(tmp_path, log):
    model = MODELS["t5"]()
    trainer_for(model, tmp_path, [ASPCallback(method="reconstruct")], max_steps=1).train()
    assert is_2_4(weights(model)["t5.decoder.block.1.layer.1.EncDecAttention.k.weight"])
    assert "by magnitude" not in log.text
