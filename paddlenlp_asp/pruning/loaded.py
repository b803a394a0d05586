"""Giving a model that was saved sparse its masks back."""

from paddle import nn
from paddlenlp.utils.log import logger

from ..errors import first_few
from ..masks.weights import count_nonzero, has_pattern
from ..metadata import Metadata
from ..parallel.mesh import is_on_this_rank
from ..parallel.split import ModelSplit
from ..runtime.tensors import local
from .lora import enable_adapter_masks
from .mask_state import adopt_mask
from .saving import check_every_save
from .selection import find_candidates, recorded_in
from .undecorated import UndecoratedWarning


def adopt_masks(model: nn.Layer, metadata: Metadata, source: str) -> None:
    """Mark the weights that have the pattern, and warn of any that `metadata` claims without cause.

    The weights decide, because the model may have been loaded under other names. It is not collective.
    """
    enable_adapter_masks()
    check_every_save()
    pattern, warning, lacking = metadata.settings.pattern, UndecoratedWarning(), []
    candidates = find_candidates(model, metadata.settings, ModelSplit.of(model))
    recorded = {found.name for found in recorded_in(metadata, model, candidates)}
    for found in (found for found in candidates if is_on_this_rank(found.weight)):
        values = local(found.weight)
        if not has_pattern(values, pattern, found.axis):
            lacking += [found.name] if found.name in recorded else []
        # Zeros alone have any pattern.
        elif found.name in recorded or count_nonzero(values):
            adopt_mask(found.weight, pattern, found.axis)
            warning.watch(found.name, found.weight)
    if lacking:
        logger.warning(f"{source} is labelled {pattern}, but these weights are not: {first_few(lacking)}.")
