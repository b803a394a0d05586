"""The Trainer that acts on the flags."""

from typing import Any

from paddlenlp.trainer import Trainer
from paddlenlp.utils.log import logger

from ...config import DEFAULTS
from .callback import ASPCallback
from .mixin import ASPTrainerMixin, extend


class ASPTrainer(ASPTrainerMixin, Trainer):
    """PaddleNLP's `Trainer`, sparse when `args.asp` is true. It takes the same arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.model is None:
            return
        extend(self)
        if any(isinstance(callback, ASPCallback) for callback in self.callback_handler.callbacks):
            return
        if getattr(self.args, "asp", False):
            callback = ASPCallback()
            # Ahead of the user's callbacks, so that they see the pruned model.
            self.callback_handler.callbacks.insert(0, callback)
            callback.on_init_end(self.args, self.state, self.control)
        elif self.args.do_predict and not self.args.do_train:
            return
        elif not hasattr(self.args, "asp") or any(_is_given(self.args, f"asp_{name}") for name in DEFAULTS):
            logger.warning("ASPTrainer trains dense: to train sparse, set asp in ASPTrainingArguments.")


def _is_given(args: Any, flag: str) -> bool:
    """Compare a flag with the default of its own class, which a script may have changed."""
    return getattr(args, flag) != getattr(type(args), flag)
