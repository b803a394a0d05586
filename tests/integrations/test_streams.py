"""Calibrating on training data that can be read only once."""

import paddle
import pytest
from paddlenlp.trainer import Trainer, TrainingArguments

from paddlenlp_asp import ASPCallback
from tests.parallel import job
from tests.ranks import on_ranks
from tests.support import Tokens, is_2_4, linears, llama, weights


class OneShot(paddle.io.IterableDataset):
    def __init__(self, size):
        data = Tokens(size)
        self.rows = (data[index] for index in range(size))

    def __iter__(self):
        yield from self.rows


def train_on_stream(folder, size, start_step, samples):
    """Returns the rows that training got, and the weights."""

    class Recording(Trainer):
        def training_step(self, model, inputs):
            seen.extend(inputs["input_ids"].tolist())
            return super().training_step(model, inputs)

    seen, args = [], job.arguments(folder, TrainingArguments, max_steps=size // job.BATCH)
    callback = ASPCallback(method="sparsegpt", start_step=start_step, calibration_samples=samples)
    trainer = Recording(model=llama(), args=args, train_dataset=OneShot(size), callbacks=[callback])
    trainer.train()
    return seen, weights(trainer.model)


@pytest.mark.parametrize(
    ("ranks", "size", "start_step", "samples"), [(1, 24, 0, 8), (1, 24, 4, 8), (1, 8, 0, 128), (2, 24, 1, 12)]
)
def test_training_gets_every_row(ranks, size, start_step, samples, tmp_path):
    results = on_ranks(ranks, train_on_stream, tmp_path, size, start_step, samples)
    assert sorted(row for seen, _ in results for row in seen) == sorted(Tokens(size).ids[:, :-1].tolist())
    for name, weight in linears(results[0][1]).items():
        assert is_2_4(weight) and (weight != weights(llama())[name]).all()
