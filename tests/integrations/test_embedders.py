"""Contrastive training on pairs: under `EmbeddingTrainer`, in a Layer, and in `compute_loss`."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle import nn
from paddlenlp.data import DataCollatorForEmbedding
from paddlenlp.datasets.embedding_dataset import Pair, Sequence
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.transformers import BertConfig, BertModel, Qwen2Config, Qwen2SentenceEmbedding
from paddlenlp.trl import EmbeddingTrainer

from paddlenlp_asp import ASPCallback, prune_model
from tests.support import SIZES, VOCABULARY, fresh_names, is_2_4, linears, weights

SIZES = SIZES | {"initializer_range": 0.2}
FLAGS = {"device": "cpu", "report_to": "none", "disable_tqdm": True, "save_strategy": "no", "max_steps": 2}
FLAGS |= {"per_device_train_batch_size": 4, "logging_steps": 1, "remove_unused_columns": False}
RANDOM = np.random.default_rng(0)
PAIRS = [
    (RANDOM.integers(1, VOCABULARY, 2 + at % 3), RANDOM.integers(1, VOCABULARY, 5 + at % 4))
    for at in range(24)
]


def trained(model):
    for vector in (one for one in model.parameters() if one.ndim == 1):
        vector.set_value(vector + 0.1 * paddle.randn(vector.shape))
    return model


def embedding_trainer(folder, settings, length=8, **flags):
    def sequence(ids):
        return Sequence(ids.tolist(), list(range(len(ids))))

    fresh_names(0)
    config = Qwen2Config(**SIZES, num_key_value_heads=2, use_cache=False)
    config.embedding_negatives_cross_device = False
    loss = {"embedding_matryoshka_dims": None, "loss_type": "contrastive", "embedding_temperature": 0.02}
    return EmbeddingTrainer(
        SimpleNamespace(embedding_negatives_cross_device=False, **loss),
        model=trained(Qwen2SentenceEmbedding(config)),
        args=TrainingArguments(str(folder), **FLAGS | flags),
        train_dataset=[[Pair(sequence(query), [sequence(passage)])] for query, passage in PAIRS],
        data_collator=DataCollatorForEmbedding(
            SimpleNamespace(pad_token_id=0), max_query_len=length, max_passage_len=length
        ),
        callbacks=[ASPCallback(**settings)],
    )


def bert():
    config = BertConfig(**SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return trained(BertModel(config))


def contrastive(queries, passages):
    return nn.functional.cross_entropy(queries @ passages.T, paddle.arange(len(queries)))


class Pooled(nn.Layer):
    """One vector for each text, after a projection of its own."""

    def __init__(self):
        super().__init__()
        self.bert = bert()
        self.reduce = nn.Linear(16, 8)

    def forward(self, input_ids):
        return self.reduce(self.bert(input_ids)[0][:, 0])


class Towers(nn.Layer):
    def __init__(self, shared):
        super().__init__()
        self.of_query = Pooled()
        self.of_passage = self.of_query if shared else Pooled()

    def forward(self, query, passage):
        return contrastive(self.of_query(**query), self.of_passage(**passage))


class FlatPairs(nn.Layer):
    """As in PaddleNLP's application for neural search."""

    def __init__(self):
        super().__init__()
        self.bert = bert()

    def forward(self, query_input_ids, title_input_ids):
        return contrastive(self.bert(query_input_ids)[0][:, 0], self.bert(title_input_ids)[0][:, 0])


class PairTrainer(Trainer):
    def compute_loss(self, model, inputs):
        sides = [model(**inputs[name]) for name in ("query", "passage")]
        return contrastive(*(side[0][:, 0] if isinstance(side, tuple) else side for side in sides))


KINDS = {
    "flat_layer": (FlatPairs, Trainer),
    "nested_layer": (lambda: Towers(shared=True), Trainer),
    "two_towers": (lambda: Towers(shared=False), Trainer),
    "compute_loss": (bert, PairTrainer),
    "compute_loss_on_vectors": (Pooled, PairTrainer),
}


def pair_trainer(kind, folder, settings, length=8, **flags):
    def collate(pairs):
        query, passage = (
            np.stack([np.pad(ids, (0, length - len(ids))) for ids in side])
            for side in zip(*pairs, strict=True)
        )
        if kind == "flat_layer":
            return {"query_input_ids": query, "title_input_ids": passage}
        return {"query": {"input_ids": query}, "passage": {"input_ids": passage}}

    if kind == "embedding_trainer":
        return embedding_trainer(folder, settings, length, **flags)
    fresh_names(0)
    model, trainer = KINDS[kind]
    args = TrainingArguments(str(folder), **FLAGS | flags)
    return trainer(model(), None, args, collate, PAIRS, callbacks=[ASPCallback(**settings)])


@pytest.mark.parametrize("kind", ["embedding_trainer", *KINDS])
def test_pairs_calibrate(tmp_path, kind, log):
    trainer = pair_trainer(kind, tmp_path, {}, learning_rate=0)
    dense = linears(weights(trainer.model))
    trainer.train()
    for name, weight in linears(weights(trainer.model)).items():
        # Pruning by magnitude would leave the kept values as they were.
        assert is_2_4(weight) and (weight != dense[name])[weight != 0].mean() > 0.9, name
    assert trainer.asp_run.losses.keys() == {"asp_dense_loss", "asp_pruned_loss", "asp_final_loss"}
    assert "by magnitude" not in log.text


@pytest.mark.parametrize("kind", ["embedding_trainer", "flat_layer", "nested_layer", "compute_loss"])
def test_the_padding_of_pairs_does_not_count(tmp_path, kind):
    def pruned(length):
        trainer = pair_trainer(kind, tmp_path / str(length), {"method": "sparsegpt"}, length, learning_rate=0)
        trainer.train()
        return linears(weights(trainer.model))

    longer = pruned(16)
    for name, weight in pruned(8).items():
        np.testing.assert_allclose(weight, longer[name], atol=1e-4, err_msg=name)


def test_prune_model_gives_plain_texts_to_the_encoder_of_a_model_of_pairs():
    model = FlatPairs()
    dense = linears(weights(model))
    prune_model(model, method="sparsegpt", calibration=[{"input_ids": passage} for _, passage in PAIRS])
    for name, weight in linears(weights(model)).items():
        assert is_2_4(weight) and (weight != dense[name])[weight != 0].any()
