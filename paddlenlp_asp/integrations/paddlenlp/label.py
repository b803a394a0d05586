"""Checking the weights of all ranks before a Trainer saves them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from paddlenlp.utils.log import logger

from ...metadata import Metadata, model_metadata
from ...pruning.saving import saving_as
from ...pruning.sparse_model import SparseModel
from ...training.controller import Controller


@contextmanager
def true_metadata(
    model: Any, controller: Controller | None, in_checkpoint: bool
) -> Iterator[Metadata | None]:
    """Yield the metadata if the weights have the pattern. Otherwise the config has no `asp` key inside."""
    metadata = model_metadata(model) or (controller.metadata() if controller else None)
    if metadata and controller and not in_checkpoint:
        # A final save has masked a recipe's latent weights.
        metadata = replace(metadata, latent=False)
    if metadata is None and controller and not in_checkpoint:
        logger.warning("The model is saved dense, because training has not reached asp_start_step.")
    dense = _dense_weights(model, controller, metadata) if metadata and not metadata.latent else []
    with saving_as(model, dense):
        yield None if dense else metadata


def _dense_weights(model: Any, controller: Controller | None, metadata: Metadata) -> list[str]:
    if controller and controller.metadata():
        return controller.sparse.dense_weights()
    return SparseModel.as_recorded(model, metadata).dense_weights()
