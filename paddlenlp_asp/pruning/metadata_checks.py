"""Checking the weights against the `asp` key at each load and save, so that the key is always true.

PaddleNLP's classes are wrapped when the process first has a pruned model.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

from paddle import nn
from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils.log import logger

from ..errors import first_few
from ..lora.marks import enable_adapter_masks
from ..masks.arrays import Array
from ..masks.weights import count_nonzero, has_pattern
from ..metadata import Metadata, config_owner, model_metadata, without_metadata
from ..parallel.mesh import is_on_this_rank
from ..patches.saving import around_every_save
from ..runtime.offload import is_empty
from ..runtime.tensors import local
from .mask_state import UndecoratedGuard, adopt_mask
from .selection import find_candidates, recorded_in

# True inside a save whose weights have been checked. One of PaddleNLP's savers may call another.
_is_checked = ContextVar("is_checked", default=False)


def adopt_masks(model: nn.Layer, metadata: Metadata, source: str) -> None:
    """Mark the loaded weights that have the pattern, and warn of any that `metadata` claims without cause.

    The weights decide, because the model may have been loaded under other names. It is not collective.
    """
    enable_adapter_masks()
    check_every_save()
    pattern = metadata.settings.pattern
    candidates = find_candidates(model, metadata.settings)
    recorded = set(recorded_in(metadata, model, candidates))
    guard = UndecoratedGuard()
    dense = []
    for candidate in candidates:
        if not is_on_this_rank(candidate.weight):
            continue
        values = local(candidate.weight)
        if has_pattern(values, pattern, candidate.axis):
            # Zeros alone have any pattern.
            if candidate in recorded or count_nonzero(values):
                adopt_mask(candidate.weight, pattern, candidate.axis)
                guard.watch(candidate.name, candidate.weight)
        elif candidate in recorded:
            dense.append(candidate.name)
    if dense:
        logger.warning(f"{source} is labelled {pattern}, but these weights are not: {first_few(dense)}.")


def check_every_save() -> None:
    """Patch PaddleNLP's savers, so that a model which has lost its pattern is saved as a dense one."""
    around_every_save(_checked_save)


@contextmanager
def saving_as(model: nn.Layer, dense: list[str]) -> Iterator[None]:
    """Surround a save whose weights are checked already. If any is `dense`, the `asp` key is left out."""
    with ExitStack() as stack:
        stack.callback(_is_checked.reset, _is_checked.set(True))
        if dense:
            logger.warning(
                f"The model is saved as a dense one, because these weights no longer have the pattern: "
                f"{first_few(dense)}. They were trained without masks, or something else wrote to them, as "
                "an average of the weights or set_state_dict does. To prune them, call prune_model."
            )
            stack.enter_context(without_metadata(model))
        yield


def note_unsaved(model: nn.Layer) -> None:
    """Note that pruning has changed weights, which no folder holds until the model is saved."""
    config_owner(model).asp_is_unsaved = True


def is_unsaved(model: nn.Layer) -> bool:
    """Return whether the model has been pruned in this process, and not saved since."""
    return getattr(config_owner(model), "asp_is_unsaved", False)


@contextmanager
def _checked_save(model: nn.Layer, _folder: Path, state: Mapping[str, Array] | None) -> Iterator[None]:
    dense = [] if _is_checked.get() else _dense_weights(model, state or {})
    with saving_as(model, dense):
        yield
    if isinstance(model, PretrainedModel):
        model.asp_is_unsaved = False


def _dense_weights(model: nn.Layer, state: Mapping[str, Array]) -> list[str]:
    """Return the weights that lack the recorded pattern, with their values from `state` where it has them.

    It judges by what this rank holds, because the others need not be saving.
    """
    metadata = model_metadata(model)
    if not metadata or metadata.latent:
        return []
    dense = []
    for candidate in recorded_in(metadata, model, find_candidates(model, metadata.settings)):
        if is_on_this_rank(candidate.weight) and not is_empty(candidate.weight):
            values = state.get(candidate.name, candidate.weight)
            if not has_pattern(values, metadata.settings.pattern, candidate.axis):
                dense.append(candidate.name)
    return dense
