"""Contrastive training on pairs: under `EmbeddingTrainer`, in a Layer, and in `compute_loss`."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle import nn
from paddlenlp.data import DataCollatorForEmbedding
from paddlenlp.datasets.embedding_dataset import Pair, Sequence
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
from paddlenlp.transformers import BertConfig, BertModel, Qwen2Config, Qwen2SentenceEmbedding
from paddlenlp.trl import EmbeddingTrainer

from paddlenlp_asp import ASPCallback, enable_cpu_parallel, prune_model
from tests.ranks import on_ranks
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


@pytest.mark.parametrize("kind", ["embedding_trainer", *KINDS])
def test_a_contrastive_loss_retrains_with_its_teacher(tmp_path, kind, log):
    def teacher_losses(share):
        settings = {"recipe": "retrain", "retrain_length": 8, "method": "magnitude", "distill_weight": share}
        trainer = pair_trainer(kind, tmp_path / str(share), settings, learning_rate=3e-3)
        trainer.train()
        assert all(map(is_2_4, linears(weights(trainer.model)).values()))
        lines = [line for line in trainer.state.log_history if "asp_teacher_loss" in line]
        assert len(lines) == 16
        for line in lines:
            blend = share * line["asp_teacher_loss"] + (1 - share) * line["asp_task_loss"]
            assert line["loss"] == pytest.approx(blend, rel=1e-4)
        return np.mean([line["asp_teacher_loss"] for line in lines[-6:]])

    assert teacher_losses(0.999) < 0.8 * teacher_losses(0.001)
    assert "Cannot measure" not in log.text


def test_without_logits_the_teachers_loss_is_that_of_the_real_tokens_states(tmp_path):
    settings = {"distill": True, "method": "magnitude"}
    trainer = pair_trainer("flat_layer", tmp_path, settings, learning_rate=0, per_device_train_batch_size=24)

    def states():
        texts = [[paddle.to_tensor(ids[None]) for ids in side] for side in zip(*PAIRS, strict=True)]
        return [np.hstack([trainer.model.bert(ids)[0].numpy() for ids in side]) for side in texts]

    dense = states()
    trainer.train()
    errors = [
        (((own - one) ** 2).sum(-1) / (one**2).sum(-1)).mean()
        for own, one in zip(states(), dense, strict=True)
    ]
    assert trainer.state.log_history[1]["asp_teacher_loss"] == pytest.approx(np.mean(errors), rel=1e-4)


def step_of_embedding_trainer(folder, accumulation, share, flags):
    """One step of plain gradient descent, on pairs of one length. Returns the loss and the update."""
    if flags or paddle.distributed.get_world_size() > 1:
        enable_cpu_parallel()
    ranks = paddle.distributed.get_world_size()
    trainer = embedding_trainer(
        folder / str(accumulation),
        {"distill": True, "method": "sparsegpt", "distill_weight": share},
        max_steps=1,
        gradient_accumulation_steps=accumulation,
        per_device_train_batch_size=24 // accumulation // ranks,
        **flags,
    )
    trainer.train_dataset = trainer.train_dataset[::12] * 12
    trainer.embedding_negatives_cross_device = "sharding" in flags
    trainer.optimizer = paddle.optimizer.SGD(1.0, parameters=trainer.model.parameters())
    before = {}

    class AfterPruning(TrainerCallback):
        def on_prune_end(self, *_, **__):
            before.update(linears(weights(trainer.model)))

    trainer.add_callback(AfterPruning)
    loss = trainer.train().training_loss
    after = weights(trainer.model)
    return loss, np.hstack([(after[name] - before[name]).ravel() for name in before])


def assert_near(first, second, tolerance):
    for one, other in zip(first, second, strict=True):
        assert np.linalg.norm(one - other) < tolerance * np.linalg.norm(other)


@pytest.mark.parametrize("share", [0.5, 1])
def test_the_embedding_trainer_learns_the_same_when_it_accumulates(tmp_path, share):
    assert_near(*(step_of_embedding_trainer(tmp_path, steps, share, {}) for steps in (3, 1)), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, {}),
        (2, {"sharding": "stage1", "sharding_parallel_degree": 2}),
        (1, {"fp16": True, "scale_loss": 64}),
    ],
)
def test_it_learns_the_same_from_its_teacher_on_two_ranks_and_with_a_scaler(tmp_path, ranks, flags):
    expected = step_of_embedding_trainer(tmp_path / "plain", 3, 1, {})
    for found in on_ranks(ranks, step_of_embedding_trainer, tmp_path, 3, 1, flags):
        assert_near(found, expected, 0.05 if "fp16" in flags else 1e-3)
