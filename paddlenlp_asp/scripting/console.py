"""What a script prints: the pruning table, progress, warnings and the result, unless `verbose` is set."""

import logging

from paddlenlp.utils.log import logger

from ..errors import needs_attention
from ..integrations.paddlenlp.pruning_cost import CLOSING_LINE
from ..runtime.call_stack import calling_modules

_LOGGING = ("logging", "paddlenlp.utils.log", __name__)
_PROGRESS = "paddlenlp.trainer.trainer_callback"


def set_verbosity(verbose: bool) -> None:
    if verbose:
        logger.handler.removeFilter(_is_worth_showing)
    else:
        logger.handler.addFilter(_is_worth_showing)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    # A script prints this line and the verdict itself, after its last evaluation.
    if record.getMessage().startswith(CLOSING_LINE):
        return False
    if record.levelno >= logging.WARNING:
        return needs_attention(record)
    # PaddleNLP's logger names itself as the source of every record.
    source = next((module for module in calling_modules() if module not in _LOGGING), "")
    return source == _PROGRESS or not source.startswith("paddlenlp.")
