"""Calibration inside a training run: under any parallel layout, on own text too, and with a way to resume."""

import pickle
from collections.abc import Callable, Sequence
from hashlib import sha256
from pathlib import Path

from paddlenlp.trainer import TrainingArguments
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from ...lora.masking import ADAPTERS, base_of, fold_into_weight, is_masked
from ...models.unsplit import unsplit
from ...pruning.calibration.context import Precision
from ...pruning.prune import prune_calibrated
from ...pruning.sparse_model import SparseModel
from ...runtime.layers import Provide, sum_of_weights
from ...storage.journal import Journal
from ...tasks import task_of
from ...tasks.own_text import OWN_TEXT_FOLDER, OwnText

_BLOCKS_FOLDER = "asp_pruned_blocks"


def prune_in_run(
    sparse: SparseModel,
    tokenizer: PretrainedTokenizerBase | None,
    args: TrainingArguments,
    draw: Callable[[SparseModel], Sequence[object]],
    precision: Precision,
) -> None:
    """Calibrate on the batches that `draw` gives for the model that is run. `apply_masks` must follow.

    Each finished block is kept in `output_dir`, until `remove_blocks`. It is collective.
    """
    for chosen in sparse.chosen:
        if isinstance(chosen.layer, ADAPTERS) and not is_masked(chosen.layer):
            fold_into_weight(chosen.layer, sparse.layout())
    runnable, provide = unsplit(sparse)
    batches = draw(runnable)
    data = sha256(pickle.dumps(batches)).hexdigest()
    inputs = [repr(sparse.settings), sum_of_weights(runnable.model, provide), data]
    journal = Journal(Path(args.output_dir, _BLOCKS_FOLDER), inputs)
    own_text = own_text_of(runnable, provide, tokenizer, args)
    prune_calibrated(runnable, batches, precision, own_text.samples, journal=journal)
    sparse.rotated = runnable.rotated


def remove_blocks(args: TrainingArguments) -> None:
    """Delete the finished blocks, once a checkpoint or the final model has their weights."""
    if args.process_index == 0:
        Journal(Path(args.output_dir, _BLOCKS_FOLDER), None).remove()


def own_text_of(
    runnable: SparseModel, dense: Provide, tokenizer: PretrainedTokenizerBase | None, args: TrainingArguments
) -> OwnText:
    """Return the text that a model of `unsplit` writes on the weights that `dense` gives."""
    model = base_of(runnable.model)
    return OwnText(model, task_of(model, tokenizer), Path(args.output_dir, OWN_TEXT_FOLDER), dense)
