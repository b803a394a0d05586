"""The order of calibration: block by block along each chain, then the layers that lie outside all chains."""

from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from pkgutil import resolve_name

from paddle import distributed, nn
from paddlenlp.utils.log import logger
from tqdm import tqdm

from ...config import CALIBRATED_METHODS, ASPConfig
from ...errors import ASPError, first_few
from ...metadata import config_of
from ...parallel.split import ModelSplit, mode_without_blocks
from ...runtime.offload import release_freed_memory
from ...runtime.ranks import from_first_rank
from ...storage.journal import Journal, is_finished
from ..methods.base import Method
from ..selection import Candidate
from ..sparse_model import SparseModel
from .batches import CalibrationBatch, sample_length, split_batches, without_padding
from .context import CalibrationContext
from .hessian import HessianAccumulator
from .saved_blocks import restore_block, save_block
from .tracing import BlockInput, Group, enter_chain, trace

# Layers outside any chain share one pass of the model until their Hessians have this many values.
_LOOSE_VALUES = 1 << 26


def check_calibration_layout(sparse: SparseModel) -> None:
    """Raise if the model is split in a way that lets no rank run its blocks one by one."""
    mode = mode_without_blocks(sparse.model)
    if mode and not (mode == "sequence" and _method_class(sparse.settings).sequence_parallel):
        raise cannot_calibrate(sparse.settings, f"this model under {mode} parallel")


def cannot_calibrate(settings: ASPConfig, where: str) -> ASPError:
    """Return the error for a case in which no calibrated method works, with what to do instead."""
    return ASPError(
        f"{settings.method} cannot calibrate {where}. Prune first, with `paddlenlp-asp prune MODEL "
        f"--method {settings.method} --calibration_file TEXT --output_dir pruned`, and train the saved "
        'model: it keeps its mask. asp_method="magnitude" forces pruning without calibration, which loses '
        "far more accuracy."
    )


def calibrate(
    context: CalibrationContext,
    candidates: list[Candidate],
    batches: list[CalibrationBatch],
    own_batches: list[CalibrationBatch],
    journal: Journal | None,
) -> None:
    """Give the pattern to each of `candidates` that is the weight of a Linear layer and sees data.

    `own_batches` have the text that the model has written, if any.
    """
    settings = context.sparse.settings
    method = _method_class(settings)(context)
    linears = [candidate for candidate in candidates if candidate.is_linear]
    pruned: set[Candidate] = set()
    progress = tqdm(
        desc=f"Pruning by {settings.method}",
        total=len(linears),
        unit=" weights",
        disable=distributed.get_rank() > 0,
    )
    with progress, context.open():
        _, replicas = context.split.replica_and_count()
        batches = _regrouped(context, batches + own_batches, method.min_batches * replicas)
        if not own_batches:
            batches = batches + method.more_batches(batches)
        for done in _prune_in_order(method, linears, batches, journal):
            pruned.update(done)
            progress.update(len(done))
            release_freed_memory()
    left = [candidate.name for candidate in candidates if candidate not in pruned]
    if left:
        logger.warning(
            f"Pruning {first_few(left)} by magnitude: {settings.method} needs a Linear layer "
            "that the calibration data reaches."
        )


def _method_class(settings: ASPConfig) -> type[Method]:
    return resolve_name(CALIBRATED_METHODS[settings.method])


def _regrouped(
    context: CalibrationContext, batches: list[CalibrationBatch], fewest: int
) -> list[CalibrationBatch]:
    """Return the samples without their padding, if the model can run on them in that form."""
    if getattr(config_of(context.model), "sequence_parallel", False):
        return batches
    unpadded = without_padding(context.model, batches, fewest)
    if unpadded:
        # A model of one fixed length may fail in any way. The shortest batch is the likeliest to show it.
        with suppress(Exception):
            context.run(min(unpadded, key=lambda batch: sample_length(batch.kwargs)))
            return unpadded
    return split_batches(batches, fewest)


def _prune_in_order(
    method: Method, linears: list[Candidate], batches: list[CalibrationBatch], journal: Journal | None
) -> Iterator[list[Candidate]]:
    """Prune `linears`, and yield the weights of each block or pass when they are done."""
    context = method.context
    replica, replicas = context.split.replica_and_count()
    if replicas > 1:
        # The replicas then get batches of about the same sizes.
        batches = sorted(batches, key=attrgetter("tokens"), reverse=True)
    chains, loose = trace(context, batches, linears)
    for chain in chains:
        # Outside a held block, each use of a weight may be a collective, so all ranks run all batches.
        inputs = enter_chain(context, chain, batches)[replica % len(batches) :: replicas]
        method.begin_chain(inputs)
        blocks = chain.blocks[: len(chain.groups)]
        for block, groups in zip(blocks, chain.groups, strict=True):
            with context.holding(block):
                done = _prune_or_restore(method, block, groups, inputs, journal)
                if block is not blocks[-1]:
                    for block_input in inputs:
                        block_input.advance(block)
            yield done
        # Free the hidden states before the next chain's are made.
        del inputs
    for groups in _within_budget(context.split, loose):
        hessians = HessianAccumulator(method, groups)
        for batch in batches:
            with hessians.watching(batch):
                context.run(batch)
        yield method.prune_layers(hessians)


def _prune_or_restore(
    method: Method, block: nn.Layer, groups: list[Group], inputs: list[BlockInput], journal: Journal | None
) -> list[Candidate]:
    """Prune a block and save it in the `journal`, unless an earlier run has done so."""
    if not groups:
        method.skip_block(block)
        return []
    if journal is None:
        return method.prune_block(block, groups, inputs)
    candidates = [candidate for group in groups for candidate in group]
    folder = journal.folder("matrices", [candidate.name for candidate in candidates])
    if from_first_rank(is_finished(folder)):
        method.skip_block(block)
        return restore_block(method.context, candidates, folder)
    pruned = method.prune_block(block, groups, inputs)
    save_block(method.context, pruned, folder)
    return pruned


def _within_budget(split: ModelSplit, groups: list[Group]) -> Iterator[list[Group]]:
    """Yield runs of `groups` whose Hessians fit in memory together."""
    together: list[Group] = []
    values = 0
    for group in groups:
        size = split.full_shape(group[0].weight)[group[0].axis] ** 2
        if together and values + size > _LOOSE_VALUES:
            yield together
            together = []
            values = 0
        together.append(group)
        values += size
    if together:
        yield together
