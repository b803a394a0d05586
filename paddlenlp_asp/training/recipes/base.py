"""What a training recipe must provide."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import paddle

from ...parallel.layout import Layout, ParamShard
from ...pruning.sparse_model import SparseModel


@dataclass(frozen=True)
class Schedule:
    max_steps: int = 0
    warmup_steps: int = 0


class Recipe(ABC):
    """How a model trains from the step of pruning on. Only `start` must be overridden.

    Any weight with an attached mask is masked by the optimizer hook, without the recipe's help.
    """

    latent = False
    """Whether the parameters stay dense in training. Checkpoints then say so, and the run ends by pruning."""

    def __init__(self, sparse: SparseModel, schedule: Schedule) -> None:
        self.sparse, self.schedule = sparse, schedule

    @abstractmethod
    def start(self) -> None:
        """Make the model compute with sparse weights. A resumed run calls it again."""

    def before_step(self, step: int) -> None:
        """Prepare for the forward passes of a step. It may be called more than once for one step."""

    def before_update(self) -> None:
        """Check or change the gradients, before the optimizer reads them."""

    def after_update(self, weight: paddle.Tensor, layout: Layout, shard: ParamShard, rate: float) -> None:
        """Change this rank's shard of a latent weight, which was just updated at the learning `rate`."""

    def sparse_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the parameters themselves are N:M, for evaluating and saving."""
        return nullcontext()

    def metrics(self) -> dict[str, float]:
        """Return the entries for a log line. All ranks call it, so it may be collective."""
        return self.sparse.density()

    def detach(self) -> None:
        """Leave the model usable by others. It is called whenever training is left, by an exception too."""

    def finish(self) -> None:
        """Undo `start`. It is called before another recipe takes over, as when a latent run ends."""
