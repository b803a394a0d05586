"""The Trainer that acts on the flags."""

from typing import Any

from paddlenlp.trainer import Trainer
from paddlenlp.utils.log import logger

from ...config import DEFAULTS
from ...metadata import folder_metadata, model_metadata, settings_of
from ...pruning.sparse_model import is_pruned
from .callback import ASPCallback
from .checks import keeps_pattern
from .mixin import ASPTrainerMixin, extend


class ASPTrainer(ASPTrainerMixin, Trainer):
    """PaddleNLP's `Trainer`, with the same arguments. It is sparse if `args.asp` or else the model is."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.model is None:
            return
        extend(self)
        if any(isinstance(callback, ASPCallback) for callback in self.callback_handler.callbacks):
            return
        if getattr(self.args, "asp", None):
            self._add_callback_first(ASPCallback())
        elif self.asp_follow_model(None) or (self.args.do_predict and not self.args.do_train):
            return
        elif not hasattr(self.args, "asp") or any(_is_given(self.args, f"asp_{name}") for name in DEFAULTS):
            logger.warning("ASPTrainer trains dense: to train sparse, set asp in ASPTrainingArguments.")

    def asp_follow_model(self, checkpoint: str | None) -> bool:
        """If `asp` is not given, turn it on for a sparse model or checkpoint. Return whether it did."""
        if getattr(self.args, "asp", None) is not None or keeps_pattern(self):
            return False
        metadata = folder_metadata(checkpoint) if checkpoint else model_metadata(self.model)
        if not (metadata or is_pruned(self.model)):
            return False
        pattern = settings_of(metadata, {}).pattern
        logger.info(f"The model is {pattern}, and stays so. To train it dense, set asp to false.")
        self._add_callback_first(ASPCallback(pattern=str(pattern), mask_algo=pattern.algo))
        return True

    def _add_callback_first(self, callback: ASPCallback) -> None:
        """Put it ahead of the user's callbacks, so that they see the pruned model."""
        self.callback_handler.callbacks.insert(0, callback)
        callback.on_init_end(self.args, self.state, self.control)


def _is_given(args: Any, flag: str) -> bool:
    """Compare a flag with the default of its own class, which a script may have changed."""
    return getattr(args, flag) != getattr(type(args), flag)
