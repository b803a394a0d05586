"""The teacher's own text in a Trainer's run, with a batch for each of the user's."""

from paddlenlp.trainer import Trainer

from ...tasks.batches import Batch, batch_of
from ...tasks.own_text import LENGTH, MOST_TOKENS, OwnText


class OwnBatches:
    """One sample of the teacher's text for each of the user's. Making it is collective.

    A step's samples depend on its number alone, so they are the same after a resume and under any layout.
    """

    def __init__(self, trainer: Trainer, text: OwnText) -> None:
        args = self._args = trainer.args
        self._per_rank = args.per_device_train_batch_size * args.gradient_accumulation_steps
        self._per_step = self._per_rank * args.dataset_world_size
        tokens = min(trainer.state.max_steps * self._per_step * LENGTH, MOST_TOKENS * args.dataset_world_size)
        with trainer.autocast_smart_context_manager():
            self._samples = text.samples(tokens)

    def of_step(self, step: int) -> list[Batch]:
        """Return this rank's batches of a step, or none if the teacher could not write."""
        args = self._args
        if not self._samples:
            return []
        size = args.per_device_train_batch_size
        first = step * self._per_step
        if args.enable_auto_parallel:
            # Each rank gets the batch of all, and keeps its own rows.
            size *= args.dataset_world_size
        else:
            first += args.dataset_rank * self._per_rank
        return [
            batch_of([self._samples[at % len(self._samples)] for at in range(start, start + size)])
            for start in range(first, first + size * args.gradient_accumulation_steps, size)
        ]
