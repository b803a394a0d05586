"""Checking the weights against the `asp` key at each load and save, so that the key is always true.

PaddleNLP's classes are wrapped when the process first has a pruned model.
"""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from paddle import nn
from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils.log import logger

from ..errors import first_few
from ..lora.marks import enable_adapter_masks
from ..masks.weights import count_nonzero, has_pattern
from ..metadata import Metadata, config_owner, model_metadata, without_metadata
from ..parallel.mesh import is_on_this_rank
from ..parallel.split import ModelSplit
from ..patches.saving import around_every_save
from ..runtime.offload import is_empty
from ..runtime.tensors import local
from .mask_state import UndecoratedGuard, adopt_mask
from .selection import find_candidates, recorded_in

_is_checked = ContextVar("is_checked", default=False)


@functools.cache
def check_every_save() -> None:
    around_every_save(_checking)


@contextmanager
def saving_as(model: nn.Layer, dense: list[str]) -> Iterator[None]:
    """Save inside, after a check of the weights. If any is `dense`, the config has no `asp` key there."""
    if dense:
        logger.warning(
            f"The model is saved as a dense one, because these weights no longer have the pattern: "
            f"{first_few(dense)}. They were trained without masks, or something else wrote to them, as an "
            "average of the weights or set_state_dict does. To prune them, call prune_model."
        )
    token = _is_checked.set(True)
    try:
        with without_metadata(model) if dense else nullcontext():
            yield
    finally:
        _is_checked.reset(token)


def note_unsaved(model: nn.Layer) -> None:
    """Note that pruning has changed weights, which no folder holds until the model is saved."""
    config_owner(model).asp_is_unsaved = True


def is_unsaved(model: nn.Layer) -> bool:
    return getattr(config_owner(model), "asp_is_unsaved", False)


@contextmanager
def _checking(model: nn.Layer, _folder: Path, state: Mapping[str, Any] | None) -> Iterator[None]:
    metadata = None if _is_checked.get() else model_metadata(model)
    with saving_as(model, _lacking_pattern(model, metadata, state) if metadata else []):
        yield
    if isinstance(model, PretrainedModel) and is_unsaved(model):
        model.asp_is_unsaved = False


def _lacking_pattern(model: nn.Layer, metadata: Metadata, state: Mapping[str, Any] | None) -> list[str]:
    """Judge by what this rank holds, because the others need not be saving."""
    if metadata.latent:
        return []
    lacking = []
    for found in recorded_in(
        metadata, model, find_candidates(model, metadata.settings, ModelSplit.of(model))
    ):
        if is_on_this_rank(found.weight) and not is_empty(found.weight):
            values = (state or {}).get(found.name, found.weight)
            lacking += [] if has_pattern(values, metadata.settings.pattern, found.axis) else [found.name]
    return lacking


def adopt_masks(model: nn.Layer, metadata: Metadata, source: str) -> None:
    """Mark the weights that have the pattern, and warn of any that `metadata` claims without cause.

    The weights decide, because the model may have been loaded under other names. It is not collective.
    """
    enable_adapter_masks()
    check_every_save()
    pattern, guard, lacking = metadata.settings.pattern, UndecoratedGuard(), []
    candidates = find_candidates(model, metadata.settings, ModelSplit.of(model))
    recorded = {found.name for found in recorded_in(metadata, model, candidates)}
    for found in (found for found in candidates if is_on_this_rank(found.weight)):
        values = local(found.weight)
        if not has_pattern(values, pattern, found.axis):
            lacking += [found.name] if found.name in recorded else []
        # Zeros alone have any pattern.
        elif found.name in recorded or count_nonzero(values):
            adopt_mask(found.weight, pattern, found.axis)
            guard.watch(found.name, found.weight)
    if lacking:
        logger.warning(f"{source} is labelled {pattern}, but these weights are not: {first_few(lacking)}.")
