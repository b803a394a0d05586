"""What a training run does to pruned weights between updates: measure them, and ready them for saving."""

import math

from ..masks import Pattern
from ..masks.weights import count_nonzero
from ..parallel.layout import Layout
from ..upstream.tensors import flat_view, local
from . import held
from .prune import settled_layout
from .selection import Selection


def density(selection: Selection, pattern: Pattern) -> dict[str, float]:
    """Measured, not assumed: the non-zero share of the whole groups in this rank's parts."""
    nonzero, size = 0, 0
    for candidate in selection.chosen:
        layout = held.layout_for(candidate.weight) or Layout()
        part = layout.part(candidate.weight)
        band = pattern.m * math.prod(local(candidate.weight).shape[candidate.axis + 1 :])
        skipped = -part.begin % band
        if (whole := (part.size - skipped) // band * band) > 0:
            nonzero += count_nonzero(flat_view(layout.values(candidate.weight, part), skipped, whole))
            size += whole
    return {"asp_density": round(int(nonzero) / size, 6)} if size else {}


def mark_all_kept_zeros(selection: Selection) -> None:
    """So that the saved weights alone give back the masks. Every rank must ask."""
    layout = settled_layout(selection)
    masked = [(one.weight, mask) for one in selection.candidates if (mask := held.mask_of(one.weight))]
    for weight, mask in masked:
        with layout.writing(weight, mask.part, mask.keep) as copies:
            for copy, keep in copies:
                held.mark_kept_zeros(copy, keep)
    if masked:
        layout.share_parts([weight for weight, _ in masked])
