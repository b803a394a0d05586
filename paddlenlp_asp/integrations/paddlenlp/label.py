"""Checking the weights at the point of saving, so that no folder claims a pattern that its weights lack."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from paddlenlp.utils.log import logger

from ...errors import first_few
from ...metadata import Metadata, model_metadata, without_metadata
from ...pruning.sparse_model import SparseModel
from ...training.controller import Controller


@contextmanager
def true_metadata(
    model: Any, controller: Controller | None, in_checkpoint: bool
) -> Iterator[Metadata | None]:
    """Yield the metadata that the weights bear out. If they bear out none, the config has none inside."""
    metadata = model_metadata(model) or (controller.metadata() if controller else None)
    if metadata and controller and not in_checkpoint:
        # A final save has masked a recipe's latent weights.
        metadata = replace(metadata, latent=False)
    if metadata is None:
        if controller and not in_checkpoint:
            logger.warning("The model is saved dense, because training has not reached asp_start_step.")
        yield None
    elif metadata.latent or not (dense := _dense_weights(model, controller, metadata)):
        yield metadata
    else:
        logger.warning(
            f"The model is saved as a dense one, because these weights are no longer "
            f"{metadata.settings.pattern}: {first_few(dense)}. Something has written to them outside the "
            "optimizer, as an average of the weights or set_state_dict does. To prune them, call prune_model."
        )
        with without_metadata(model):
            yield None


def _dense_weights(model: Any, controller: Controller | None, metadata: Metadata) -> list[str]:
    if controller and controller.metadata():
        return controller.sparse.dense_weights()
    return SparseModel.as_recorded(model, metadata).dense_weights()
