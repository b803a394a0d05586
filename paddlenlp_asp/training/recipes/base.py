"""What a training recipe must provide."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pkgutil import resolve_name

import paddle
from paddle.optimizer.lr import LRScheduler

from ...config import RECIPES, ASPConfig
from ...files import Json
from ...parallel.layout import Layout, ParamShard
from ...pruning.sparse_model import SparseModel


@dataclass(frozen=True)
class Schedule:
    """The run as the user has set it up, before a recipe adds to it."""

    max_steps: int
    warmup_steps: int
    scheduler: LRScheduler
    resumed_state: Json
    """The `global_step` and the `log_history` that the run starts from."""


class Recipe(ABC):
    """When a run prunes its model, and how the model trains from then on. Only `start` must be overridden.

    A run calls the methods in their order here. The optimizer hook masks any weight that has a mask
    attached, without the recipe's help.
    """

    latent = False
    """Whether the parameters stay dense in training. Checkpoints then say so, and the run ends by pruning."""
    prunes_best_model = False
    """Whether `load_best_model_at_end` also applies at the end of the dense phase."""

    def __init__(self, sparse: SparseModel) -> None:
        self.sparse = sparse

    def complete_settings(self, checkpoint: str | None, log_history: list[Json]) -> ASPConfig:
        """Return the run's settings, with any change that this recipe needs. It may be collective."""
        return self.sparse.settings

    def plan(self, schedule: Schedule) -> None:
        """Set `dense_steps`, the steps before pruning, and `max_steps`, those of the whole run."""
        self.schedule = schedule
        self.dense_steps = self.sparse.settings.dense_steps(schedule.max_steps)
        self.max_steps = schedule.max_steps

    def end_dense_phase(self, step: int) -> Json:
        """Learn that the model is pruned at `step`, which may be early. Return the entries to log then."""
        return {}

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
        """Remove the hooks of `start`. It is called whenever training is left, by an exception too."""


def recipe_for(sparse: SparseModel) -> Recipe:
    """Return a new instance of the recipe that the settings of `sparse` name."""
    return resolve_name(RECIPES[sparse.settings.recipe])(sparse)
