"""A language model's own text in a Trainer's run: some to calibrate on, and a batch for each step."""

from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

from paddle import Tensor
from paddlenlp.trainer import Trainer

from ...tasks import task_of
from ...tasks.batches import Batch, batch_of
from ...tasks.own_text import FOLDER, LENGTH, MOST_TOKENS, OwnText
from ...training.distillation import base_of


def own_text_of(trainer: Trainer, dense: Callable[[Tensor], Tensor]) -> OwnText:
    """Return the text of a Trainer's model, on the weights that `dense` gives."""
    model = base_of(trainer.model)
    return OwnText(model, task_of(model, trainer.tokenizer), Path(trainer.args.output_dir, FOLDER), dense)


class OwnBatches:
    """One sample of the teacher's text for each of the user's. Making it is collective.

    A step's samples depend on its number alone, so they are the same after a resume and under any layout.
    """

    def __init__(self, trainer: Trainer, dense: Callable[[Tensor], Tensor]) -> None:
        args = self._args = trainer.args
        self._per_rank = args.per_device_train_batch_size * args.gradient_accumulation_steps
        self._per_step = self._per_rank * args.dataset_world_size
        tokens = min(trainer.state.max_steps * self._per_step * LENGTH, MOST_TOKENS * args.dataset_world_size)
        with trainer.autocast_smart_context_manager():
            self._samples = own_text_of(trainer, dense).samples(tokens)

    def of_step(self, step: int) -> Iterator[Batch]:
        """Yield this rank's batches of a step, or nothing if the teacher could not write."""
        size = self._args.per_device_train_batch_size
        if self._samples:
            for start in count(step * self._per_step + self._args.dataset_rank * self._per_rank, size):
                yield batch_of([self._samples[at % len(self._samples)] for at in range(start, start + size)])
