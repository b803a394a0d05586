"""What a script prints: the pruning table, progress, warnings and the result, unless `verbose` is set."""

import logging

from paddlenlp.utils.log import logger

from ..integrations.paddlenlp.pruning_cost import CLOSING_LINE
from ..runtime.call_stack import calling_modules

_LOGGING = ("logging", "paddlenlp.utils.log", __name__)
_PROGRESS = "paddlenlp.trainer.trainer_callback"
# PaddleNLP warns of these in ordinary runs, and the user has nothing to do about them.
_IDLE_WARNINGS = ("evaluation_strategy reset to", "Asynchronous saving is not supported")


def set_verbosity(verbose: bool) -> None:
    if verbose:
        logger.handler.removeFilter(_is_worth_showing)
    else:
        logger.handler.addFilter(_is_worth_showing)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.WARNING:
        return not record.getMessage().startswith(_IDLE_WARNINGS)
    # A script prints this line itself, after its last evaluation.
    if record.getMessage().startswith(CLOSING_LINE):
        return False
    # PaddleNLP's logger names itself as the source of every record.
    source = next((module for module in calling_modules() if module not in _LOGGING), "")
    return source == _PROGRESS or not source.startswith("paddlenlp.")
