"""What a script prints: the pruning table, progress, warnings and the result, unless `verbose` is set."""

import logging
from functools import partial
from pathlib import Path

import paddlenlp
from paddlenlp.utils.log import logger

from ..errors import needs_attention
from ..integrations.paddlenlp.pruning_cost import CLOSING_LINE


def set_verbosity(verbose: bool) -> None:
    """Show or hide PaddleNLP's own notes. Those of this package and of the script always show."""
    if verbose:
        logger.handler.removeFilter(_is_worth_showing)
    else:
        # PaddleNLP's logger would name itself as the source of every record, and not its caller.
        logger.logger.log = partial(logging.Logger.log, logger.logger, stacklevel=2)
        logger.handler.addFilter(_is_worth_showing)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    # A script prints this line and the verdict itself, after its last evaluation.
    if record.getMessage().startswith(CLOSING_LINE):
        return False
    if record.levelno >= logging.WARNING:
        return needs_attention(record)
    is_progress = record.module == "trainer_callback"
    return is_progress or not Path(record.pathname).is_relative_to(paddlenlp.__path__[0])
