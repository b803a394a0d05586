"""Whether a loss is within a budget, and which layers to leave dense if it is not."""

import math
from typing import Any

from ...evaluation.scores import Score, loss_in_words

# A task's loss grows about as this power of the distance from the dense model's outputs.
_POWER = 0.75
# As shares of the blocks' weights: the least that a round makes dense, and the most that may be dense.
_FEWEST_DENSE, _MOST_DENSE = 1 / 16, 7 / 8
# No round is tried that is expected to miss the budget by this factor.
_HOPELESS = 3


def can_tell(score: Score, budget: float) -> bool:
    """Return whether the text is enough to rule out twice the budget."""
    return score.loss_interval[1] <= 2 * budget


def excess(score: Score, budget: float | None) -> float:
    """Return the loss plus one standard error, over the budget. The margin is for the next text."""
    return (score.loss + score.loss_interval[1]) / 2 / budget if budget else 0


def verdict(score: Score, budget: float | None, of_dense: Score) -> tuple[bool, str]:
    """Return whether a model may ship, and why. `of_dense` shows what the text can tell at best."""
    loss = f"{score.title}: the loss is {loss_in_words(score.loss, score.loss_interval)}"
    if budget is None:
        return True, f"{loss}. No budget was given."
    limit = f"the budget of {100 * budget:g}%"
    if score.loss <= budget and can_tell(score, budget):
        return True, f"{loss}, which is within {limit}."
    if score.loss <= budget or not can_tell(of_dense, budget):
        more = math.ceil(max(score.loss_interval[1] - score.loss, of_dense.loss_interval[1] / 2) / budget)
        advice = f"Give at least {max(more, 2):,} times as much."
        return False, f"{loss}, but the text is too little to tell whether that is within {limit}. {advice}"
    return False, f"{loss}, which is over {limit}."


def next_dense_layers(
    layers: list[dict[str, Any]], sizes: dict[str, int], dense: list[str], excess: float
) -> list[str]:
    """Return the fewest further weights that are expected to remove `excess`, or none if none can.

    Those that cost most for their size come first. Each round adds at least a half, so that few are run.
    """
    costs = {tuple(layer["unit"]): layer["cost"] for layer in layers if layer["name"] not in dense}
    shares = {unit: sum(sizes[name] for name in unit) / sum(sizes.values()) for unit in costs}
    share = sum(sizes[name] for name in dense) / sum(sizes.values())
    useful, total, more = share + _FEWEST_DENSE, sum(costs.values()) or 1, list[str]()
    fewest, left = max(1.5 * share, useful), total
    for unit in sorted(costs, key=lambda unit: -costs[unit] / shares[unit]):
        if share + shares[unit] > _MOST_DENSE or (share >= fewest and excess * (left / total) ** _POWER <= 1):
            break
        share, left, more = share + shares[unit], max(left - costs[unit], 0), [*more, *unit]
    # A round that can add very little is the last, and is worth its time only if it is expected to succeed.
    return more if excess * (left / total) ** _POWER <= (_HOPELESS if share >= useful else 1) else []
