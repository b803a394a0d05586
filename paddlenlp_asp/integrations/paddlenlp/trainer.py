"""The Trainer that acts on the flags."""

from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.utils.log import logger

from ...config import DEFAULTS
from ...metadata import settings_of
from ...pruning.sparse_model import is_pruned
from .callback import ASPCallback
from .checks import asp_callbacks, keeps_pattern, starting_metadata
from .mixin import ASPTrainerMixin, extend


class ASPTrainer(ASPTrainerMixin, Trainer):
    """PaddleNLP's `Trainer`, which trains sparse if `args.asp` is true, or if it is unset and the model is.

    It then adds an `ASPCallback` to itself. A dense run still gets this package's fixes.

    Args:
        *args: Those of `Trainer`. Give it `ASPTrainingArguments`, which have the `asp_*` flags.
        **kwargs: Those of `Trainer`.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        if self.model is None:
            return
        extend(self)
        if asp_callbacks(self):
            return
        if getattr(self.args, "asp", None):
            self._add_callback_first(ASPCallback())
        elif not self.asp_follow_model(None) and _may_mean_sparse(self.args):
            logger.warning("ASPTrainer trains dense: to train sparse, set asp in ASPTrainingArguments.")

    def asp_follow_model(self, checkpoint: str | None) -> bool:
        """If `asp` is not given, turn it on for a sparse model or checkpoint. Return whether it did."""
        if getattr(self.args, "asp", None) is not None or keeps_pattern(self):
            return False
        metadata = starting_metadata(self.model, checkpoint)
        if not (metadata or is_pruned(self.model)):
            return False
        pattern = settings_of(metadata, {}).pattern
        logger.info(f"The model is {pattern}, and stays so. To train it dense, set asp to false.")
        self._add_callback_first(ASPCallback(pattern=str(pattern), mask_algo=pattern.algo))
        return True

    def _add_callback_first(self, callback: ASPCallback) -> None:
        """Put it ahead of the user's callbacks, so that they see the pruned model."""
        self.callback_handler.callbacks.insert(0, callback)
        callback.on_init_end(self.args)


def _may_mean_sparse(args: TrainingArguments) -> bool:
    """Return whether arguments without a true `asp` look like a mistake: stock ones, or with other flags."""
    if args.do_predict and not args.do_train:
        return False
    if not hasattr(args, "asp"):
        return True
    # A script's own class may have other defaults.
    return any(getattr(args, f"asp_{name}") != getattr(type(args), f"asp_{name}") for name in DEFAULTS)
