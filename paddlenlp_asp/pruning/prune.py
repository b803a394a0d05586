"""Pruning a model in place."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import paddle
from paddle import nn
from paddlenlp.utils.log import logger

from ..errors import ASPError, first_few
from ..masks import Pattern
from ..masks.weights import count_nonzero, has_pattern, is_finite, magnitude_mask, recovered_mask
from ..parallel.layout import Layout
from ..parallel.sharded import layout_in
from ..upstream.programs import is_program
from ..upstream.tensors import flat_view
from . import held
from .calibrated.batches import read_batches
from .calibrated.bench import Bench, Precision
from .calibrated.calibrate import calibrate, cannot_calibrate, refuse_to_calibrate
from .lora import mask_adapters, note_masked_adapters, refuse_rewriting
from .names import first_match
from .program import prune_program
from .record import recorded_in_model, write_record
from .report import PruneReport
from .selection import Candidate, Selection, select
from .settings import TRAINER_ONLY, Settings


def prune_model(model: Any, *, calibration: Any = None, **settings: Any) -> PruneReport:
    """Prune `model`, a Layer or a static Program, in place, and return what was pruned or skipped and why.

    Settings: `pattern`, `mask_algo`, `method`, `include` and `exclude`, as the `asp_*` flags. A weight that
    has the pattern already keeps its mask. To train afterwards, pass the optimizer to `decorate`.

    Any method but `magnitude` needs `calibration`: batches of the model's inputs, each a dict, a tuple or one
    array. With several ranks, all of them must then call.
    """
    if "start_step" in settings:
        raise ASPError("prune_model prunes at once and takes no start_step: call it at that step.")
    parsed = Settings.parse(**settings)
    for name in [*settings.keys() & TRAINER_ONLY, *["recipe sr_ste"] * (parsed.recipe == "sr_ste")]:
        raise ASPError(f"prune_model takes no {name}: that needs a Trainer, with ASPCallback or ASPTrainer.")
    if parsed.calibrated and calibration is None:
        raise ASPError(f"{parsed.method} needs calibration: some batches of the model's inputs.")
    if calibration is not None and not parsed.calibrated:
        raise ASPError("magnitude does not use calibration: set method to wanda, sparsegpt or reconstruct.")
    if is_program(model):
        if parsed.calibrated:
            raise cannot_calibrate(parsed, "a static Program")
        return prune_program(model, parsed)
    if not paddle.in_dynamic_mode():
        raise ASPError("In static mode, prune_model takes the main Program.")
    selection = select(model, parsed)
    refuse_rewriting(model)
    if parsed.calibrated:
        refuse_to_calibrate(selection, parsed)
        prune_calibrated(selection, parsed, lambda: calibration)
    prune_selection(model, selection, parsed)
    _warn_if_trained_undecorated(selection)
    return selection.report


def prune_calibrated(
    selection: Selection, settings: Settings, draw: Callable[[], Any], precision: Precision = nullcontext
) -> None:
    """Give new values to the chosen weights that lack the pattern. `prune_selection` must follow."""
    layout = settled_layout(selection)
    check_finite(selection, layout)
    if dense := set(without_pattern(selection, settings.pattern)):
        batches = read_batches(selection.model, draw())
        pending = [one for one in selection.chosen if one.name in dense]
        calibrate(Bench(selection, layout, precision), pending, batches, settings)


def try_calibration(selection: Selection, batches: Any, precision: Precision) -> None:
    """Raise now if the model cannot run on `batches`, and not at the step of pruning."""
    bench = Bench(selection, settled_layout(selection), precision)
    with bench.open():
        bench.run(read_batches(selection.model, batches)[0])


def prune_selection(model: nn.Layer, selection: Selection, settings: Settings) -> None:
    layout = settled_layout(selection)
    check_finite(selection, layout)
    _warn_of_weights_left_behind(selection, settings)
    for candidate in selection.chosen:
        prune_weight(candidate.weight, settings.pattern, candidate.axis, layout)
    write_record(model, settings)
    note_masked_adapters(model)
    logger.info(str(selection.report))


def prune_weight(weight: paddle.Tensor, pattern: Pattern, axis: int, layout: Layout) -> held.HeldMask:
    """Give one weight the pattern, and keep the piece of its mask that this rank needs."""
    whole = layout.whole(weight)
    choose = recovered_mask if has_pattern(whole, pattern, axis) else magnitude_mask
    keep = flat_view(choose(whole, pattern, axis))
    held.zero_pruned(whole, keep)
    held.mark_kept_zeros(whole, keep)

    mask_adapters()
    part = layout.part(weight)
    own = flat_view(keep, part.begin, part.size).clone() if part.size else None
    with layout.writing(weight, part, own) as copies:
        for copy, kept in copies:
            held.zero_pruned(copy, kept)
            held.mark_kept_zeros(copy, kept)
    mask = held.HeldMask.of(pattern, axis, part, own)
    held.attach_mask(weight, mask)
    return mask


def recall_kept_zeros(weights: list[paddle.Tensor], layout: Layout) -> None:
    """Mark the zeros that are only a rounding of a loaded master weight, so that they stay kept."""
    half = [one for one in weights if one.element_size() == 2 and not one.is_dist()]
    for weight in half:
        with layout.writing(weight, layout.part(weight), None) as copies:
            for master, _ in copies[1:]:
                held.mark_kept_zeros(copies[0][0], held.present(master))
    if half:
        layout.share_parts(half)


def keep_existing_masks(selection: Selection, settings: Settings) -> bool:
    """Hold the mask of each chosen weight that has the pattern, and free the rest. True if all have it."""
    layout = settled_layout(selection)
    dense = set(without_pattern(selection, settings.pattern))
    if not dense:
        return True
    _warn_of_weights_left_behind(selection, settings)
    write_record(selection.model, None)
    # A weight that starts as all zeros has the pattern, but no mask yet.
    dense.update(_failing(selection, lambda one: bool(count_nonzero(layout.whole(one.weight)))))
    for one in selection.chosen:
        held.attach_mask(one.weight, None)
        if one.name not in dense:
            prune_weight(one.weight, settings.pattern, one.axis, layout)
    return False


def _warn_of_weights_left_behind(selection: Selection, settings: Settings) -> None:
    """Of a model that was pruned with other settings."""
    earlier = recorded_in_model(selection.model)
    if earlier is None:
        return
    if earlier.pattern != settings.pattern:
        logger.warning(
            f"The model was pruned to {earlier.pattern} ({earlier.pattern.algo}), and is now kept "
            f"{settings.pattern} ({settings.pattern.algo})."
        )
    if earlier.as_record() == settings.as_record():
        return
    layout = settled_layout(selection)
    if spared := [one.name for one in selection.chosen if first_match(earlier.exclude, [one.name])]:
        logger.warning(
            f"{first_few(spared)} will be pruned: the model was pruned with exclude {list(earlier.exclude)}."
        )
    unheld = (one for one in selection.candidates if one.reason and not held.mask_of(one.weight))
    if sparse := [
        one.name for one in unheld if has_pattern(layout.whole(one.weight), earlier.pattern, one.axis)
    ]:
        logger.warning(
            f"{first_few(sparse)} will turn dense: the model was pruned with include {list(earlier.include)} "
            f"and exclude {list(earlier.exclude)}."
        )


def settled_layout(selection: Selection) -> Layout:
    """Where the weights live, with all of them up to date."""
    layouts = (held.layout_for(candidate.weight) for candidate in selection.candidates)
    layout = next(filter(None, layouts), None) or layout_in(selection.model)
    layout.finish_gathers()
    return layout


def without_pattern(selection: Selection, pattern: Pattern) -> list[str]:
    """The chosen weights that lack the pattern, on any rank."""
    layout = settled_layout(selection)
    return _failing(selection, lambda one: has_pattern(layout.whole(one.weight), pattern, one.axis))


def _failing(selection: Selection, passes: Callable[[Candidate], bool]) -> list[str]:
    # Ranks that judged by their own pieces alone would part ways, and hang.
    names = [one.name for one in selection.chosen if not passes(one)]
    return list(dict.fromkeys(selection.split.from_everywhere(names)))


def check_finite(selection: Selection, layout: Layout) -> None:
    if broken := _failing(selection, lambda one: is_finite(layout.whole(one.weight))):
        raise ASPError(f"Cannot prune: NaN or infinite values in {first_few(broken)}.")


def _warn_if_trained_undecorated(selection: Selection) -> None:
    unchecked = {one.name: one.weight for one in selection.chosen if not one.weight.stop_gradient}

    def check(name: str, _gradient: paddle.Tensor) -> None:
        weight = unchecked.pop(name, None)
        if weight is not None and held.mask_of(weight) and not held.layout_for(weight):
            unchecked.clear()
            logger.warning(
                f"The pruned weight {name} is being trained without decorate(optimizer) or ASPCallback: "
                "the next optimizer step will make it dense."
            )

    for name, weight in unchecked.items():
        weight.register_hook(partial(check, name))
