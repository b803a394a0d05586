"""The order of work: block by block along each chain, then whatever lies outside the chains."""

from collections.abc import Callable, Iterator
from functools import partial

import paddle
from paddle import distributed, nn
from paddlenlp.utils.log import logger
from tqdm import tqdm

from ...errors import ASPError, first_few
from ...masks import Pattern
from ...masks.arrays import Array
from ..selection import Candidate, Selection
from ..settings import Settings
from .admm import Spectrum, admm
from .batches import Batch, split_batches
from .bench import Bench
from .reconstruct import reconstruct_chain
from .sparsegpt import inverse_factor, sparsegpt
from .statistics import Statistics
from .structure import Call, Group, advance, enter_chain, trace
from .wanda import wanda

# Layers outside any chain share a pass of the whole model until their statistics have this many values.
_LOOSE_VALUES = 1 << 26
# The fit takes a step a batch, and needs a few dozen.
_LEAST_FIT_BATCHES = 32


def refuse_to_calibrate(selection: Selection, settings: Settings) -> None:
    """Raise if the model is laid out so that no rank can run its blocks one by one."""
    config = getattr(selection.model, "config", None)
    obstacles = {
        "pipeline parallel": selection.split.pipeline is not None,
        "semi-auto parallel": selection.split.meshes,
        "context or sep parallel": any(
            getattr(config, f"{name}_parallel_degree", 1) > 1 for name in ("context", "sep")
        ),
        "sequence parallel": settings.method == "reconstruct" and getattr(config, "sequence_parallel", False),
    }
    for name in (name for name, applies in obstacles.items() if applies):
        raise cannot_calibrate(settings, f"under {name}")


def cannot_calibrate(settings: Settings, where: str) -> ASPError:
    return ASPError(
        f"{settings.method} cannot calibrate {where}. Prune first, with `paddlenlp-asp prune --method "
        f"{settings.method}` or prune_model, and train the saved model: it keeps its mask."
    )


def calibrate(bench: Bench, candidates: list[Candidate], batches: list[Batch], settings: Settings) -> None:
    """Give the pattern to each of `candidates` that is the weight of a Linear layer and sees data."""
    linears = [one for one in candidates if one.is_linear]
    if settings.method == "reconstruct":
        batches = split_batches(batches, _LEAST_FIT_BATCHES)
    left = dict.fromkeys(one.name for one in candidates)
    bar = tqdm(
        desc=f"Pruning by {settings.method}",
        total=len(linears),
        unit=" weights",
        disable=distributed.get_rank() > 0,
    )
    with bench.open(), bar:
        for done in _stages(bench, linears, batches, settings):
            for one in done:
                del left[one.name]
            bar.update(len(done))
    if left:
        logger.warning(
            f"Pruning {first_few(left)} by magnitude: {settings.method} needs a Linear layer "
            "that the calibration data reaches."
        )


def _stages(
    bench: Bench, linears: list[Candidate], batches: list[Batch], settings: Settings
) -> Iterator[list[Candidate]]:
    chains, groups = trace(bench, batches[0], linears)
    for chain in chains:
        inside = [_take_groups(groups, block) for block in chain]
        while inside and not inside[-1]:
            inside.pop()
        if inside:
            hidden, calls = enter_chain(bench, chain, batches)
            if settings.method == "reconstruct":
                yield from reconstruct_chain(bench, chain, inside, hidden, calls, settings.pattern)
            else:
                yield from _one_shot_chain(bench, chain, inside, hidden, calls, settings)
    for share in _within_budget(bench, groups):
        statistics = Statistics(bench, share, diagonal=settings.method == "wanda")
        for batch in batches:
            with statistics.watching(batch):
                bench.run(batch)
        yield _prune(bench, statistics, settings)


def _one_shot_chain(
    bench: Bench,
    chain: list[nn.Layer],
    groups: list[list[Group]],
    hidden: list[paddle.Tensor],
    calls: list[Call],
    settings: Settings,
) -> Iterator[list[Candidate]]:
    for block, inside in zip(chain, groups, strict=False):
        with bench.holding(block):
            statistics = Statistics(bench, inside, diagonal=settings.method == "wanda")
            for call, states in zip(calls, hidden, strict=True) if inside else ():
                with statistics.watching(call.batch):
                    call.run(bench, block, states)
            done = _prune(bench, statistics, settings)
            if block is not chain[len(groups) - 1]:
                advance(bench, block, hidden, calls)
        yield done


def _prune(bench: Bench, statistics: Statistics, settings: Settings) -> list[Candidate]:
    done = []
    for group, found in statistics.take():
        solve = _solver(settings.method, found, settings.pattern)
        for one in group:
            bench.commit(one, bench.piece(one, solve(bench.matrix(one))))
        done += group
    return done


def _solver(method: str, statistic: Array, pattern: Pattern) -> Callable[[Array], Array]:
    if method == "wanda":
        return partial(wanda, energies=statistic, pattern=pattern)
    if method == "sparsegpt":
        return partial(sparsegpt, factor=inverse_factor(statistic), pattern=pattern)
    return partial(admm, gram=Spectrum.of(statistic), metric=None, pattern=pattern)


def _take_groups(groups: list[Group], block: nn.Layer) -> list[Group]:
    """Remove from `groups` those that lie in `block`."""
    layers = set(map(id, block.sublayers(include_self=True)))
    within = [all(id(one.layers[0]) in layers for one in group) for group in groups]
    taken = [group for group, inside in zip(groups, within, strict=True) if inside]
    groups[:] = [group for group, inside in zip(groups, within, strict=True) if not inside]
    return taken


def _within_budget(bench: Bench, groups: list[Group]) -> Iterator[list[Group]]:
    share: list[Group] = []
    values = 0
    for group in groups:
        size = bench.split.whole_shape(group[0].weight)[group[0].axis] ** 2
        if share and values + size > _LOOSE_VALUES:
            yield share
            share, values = [], 0
        share.append(group)
        values += size
    if share:
        yield share
