"""The order of calibration: block by block along each chain, then the layers that lie outside all chains."""

from collections.abc import Iterator
from contextlib import suppress
from pkgutil import resolve_name

from paddle import distributed
from paddlenlp.utils.log import logger
from tqdm import tqdm

from ...config import CALIBRATED_METHODS, ASPConfig
from ...errors import ASPError, first_few
from ...metadata import config_of
from ...runtime.offload import release_freed_memory
from ...storage.journal import Journal
from ..methods.base import Method
from ..selection import Candidate
from ..sparse_model import SparseModel
from .batches import CalibrationBatch, sample_length, split_batches, without_padding
from .context import CalibrationContext
from .tracing import Group, enter_chain, trace

# Layers outside any chain share one pass of the model until their Hessians have this many values.
_LOOSE_VALUES = 1 << 26
FORCE_MAGNITUDE = 'asp_method="magnitude" forces pruning without calibration, which loses far more accuracy.'


def check_calibration_layout(sparse: SparseModel) -> None:
    """Raise if the model is split in a way that lets no rank run its blocks one by one."""
    config, method = getattr(sparse.model, "config", None), _method_class(sparse.settings)
    degrees = [getattr(config, f"{name}_parallel_degree", 1) for name in ("context", "sep")]
    obstacles = {
        "pipeline parallel": sparse.split.pipeline is not None,
        "semi-auto parallel": sparse.split.meshes,
        "context or sep parallel": any(degree > 1 for degree in degrees),
        "sequence parallel": getattr(config, "sequence_parallel", 0) and not method.sequence_parallel,
    }
    for name, applies in obstacles.items():
        if applies:
            raise cannot_calibrate(sparse.settings, f"under {name}")


def cannot_calibrate(settings: ASPConfig, where: str) -> ASPError:
    method = "" if settings.method == "reconstruct" else f"--method {settings.method} "
    return ASPError(
        f"{settings.method} cannot calibrate {where}. Prune first, with `paddlenlp-asp prune MODEL "
        f"{method}--calibration_file TEXT --output_dir pruned`, and train the saved model: it keeps "
        f"its mask. {FORCE_MAGNITUDE}"
    )


def calibrate(
    context: CalibrationContext,
    candidates: list[Candidate],
    batches: list[CalibrationBatch],
    settings: ASPConfig,
    journal: Journal | None,
) -> None:
    """Give the pattern to each of `candidates` that is the weight of a Linear layer and sees data."""
    method = _method_class(settings)(context, settings.pattern)
    linears = [candidate for candidate in candidates if candidate.is_linear]
    left = dict.fromkeys(candidate.name for candidate in candidates)
    title, quiet = f"Pruning by {settings.method}", distributed.get_rank() > 0
    with context.open(), tqdm(desc=title, total=len(linears), unit=" weights", disable=quiet) as progress:
        batches = _prepared(context, batches, method.min_batches)
        for done in _prune_in_order(
            context, method, linears, batches + method.more_batches(batches), journal
        ):
            for candidate in done:
                del left[candidate.name]
            progress.update(len(done))
            release_freed_memory()
    if left:
        logger.warning(
            f"Pruning {first_few(left)} by magnitude: {settings.method} needs a Linear layer "
            "that the calibration data reaches."
        )


def _method_class(settings: ASPConfig) -> type[Method]:
    return resolve_name(CALIBRATED_METHODS[settings.method])


def _prepared(
    context: CalibrationContext, batches: list[CalibrationBatch], fewest: int
) -> list[CalibrationBatch]:
    """Return the samples without their padding, if the model can run on them in that form."""
    if getattr(config_of(context.model), "sequence_parallel", False):
        return batches
    if unpadded := without_padding(context.model, batches, fewest):
        # A model of one fixed length may fail in any way. The shortest batch is the likeliest to show it.
        with suppress(Exception):
            context.run(min(unpadded, key=lambda batch: sample_length(batch.kwargs)))
            return unpadded
    return split_batches(batches, fewest)


def _prune_in_order(
    context: CalibrationContext,
    method: Method,
    linears: list[Candidate],
    batches: list[CalibrationBatch],
    journal: Journal | None,
) -> Iterator[list[Candidate]]:
    traced = trace(context, batches, linears)
    for chain, inside in traced.chains:
        while inside and not inside[-1]:
            inside.pop()
        if inside:
            yield from method.prune_chain(
                chain.blocks, inside, *enter_chain(context, chain, batches), journal
            )
    for together in _within_budget(context, traced.loose):
        hessians = method.accumulator(together)
        for batch in batches:
            with hessians.watching(batch):
                context.run(batch)
        yield method.prune_layers(hessians)


def _within_budget(context: CalibrationContext, groups: list[Group]) -> Iterator[list[Group]]:
    together: list[Group] = []
    values = 0
    for group in groups:
        size = context.split.full_shape(group[0].weight)[group[0].axis] ** 2
        if together and values + size > _LOOSE_VALUES:
            yield together
            together, values = [], 0
        together.append(group)
        values += size
    if together:
        yield together
