"""Whether a loss is within a budget, and which layers to leave dense if it is not."""

import math
from collections.abc import Iterable

from ...files import Json
from ...scoring.verdict import Verdict

# A task's loss grows about as this power of the distance from the dense model's outputs.
_POWER = 0.75
# As shares of the blocks' weights: the least that a round makes dense, and the most that may be dense.
_FEWEST_DENSE = 1 / 16
_MOST_DENSE = 7 / 8
# No round is tried that is expected to miss the budget by this factor.
_HOPELESS = 3
# A class that is clearly lost counts as missing it by this factor.
_LOST_PART = 2


def can_tell(verdict: Verdict, budget: float) -> bool:
    """Return whether the text is enough to rule out twice the budget."""
    return verdict.scores[0].loss_interval[1] <= 2 * budget


def needs_more_text(verdict: Verdict, budget: float | None) -> bool:
    """Return whether the losses are within the budget, but their interval is too wide to be sure."""
    if budget is None or can_tell(verdict, budget):
        return False
    return all(score.loss <= most for score, most in verdict.limits(budget))


def excess(verdict: Verdict, budget: float | None) -> float:
    """Return the largest loss as a multiple of its limit. Each has a margin, which is for the next text."""
    if budget is None:
        return 0
    losses = [(score.loss + score.margin) / most for score, most in verdict.limits(budget)]
    if verdict.lost_part(budget):
        losses.append(_LOST_PART)
    return max(0, *losses)


def decide(verdict: Verdict, budget: float | None, of_dense: Verdict) -> tuple[bool, str]:
    """Return whether a model may ship, and why. `of_dense` shows what the text can tell at best."""
    if budget is None:
        return True, verdict.sentence("Next, give more text and --max_steps, or set a --max_loss.")
    claim = verdict.claim()
    main = verdict.scores[0]
    limit = f"the budget of {100 * budget:g}%"
    if verdict.lost_part(budget):
        return False, f"{claim} That is too much for one part of the scores to lose."
    may_be_within = main.loss_interval[0] <= budget
    if needs_more_text(verdict, budget) or (may_be_within and not can_tell(of_dense, budget)):
        more = max(math.ceil(2 * max(main.margin, of_dense.scores[0].margin) / budget), 2)
        advice = f"Give at least {more:,} times as much."
        return False, f"{claim} The text is too little to tell whether that is within {limit}. {advice}"
    if main.loss > budget:
        return False, f"{claim} That is over {limit}."
    for score, most in verdict.limits(budget):
        if score.loss > most:
            reason = f"Without --eval_file, {limit} lets only {100 * most:g}% of the answers change."
            return False, f"{claim} {reason}"
    return True, f"{claim} That is within {limit}."


def share_of(names: Iterable[str], sizes: dict[str, int]) -> float:
    """Return the share of all values that the weights of these `names` hold."""
    return sum(sizes[name] for name in names) / sum(sizes.values())


def next_dense_layers(
    layers: list[Json], sizes: dict[str, int], dense: list[str], excess: float
) -> list[str]:
    """Return the fewest further weights that are expected to remove `excess`, or none if none can.

    Those that cost most for their size come first. Each round adds at least a half, so that few are run.
    """
    costs = {tuple(layer["unit"]): layer["cost"] for layer in layers if layer["name"] not in dense}
    total_cost = cost_left = sum(costs.values()) or 1
    share = share_of(dense, sizes)
    useful_share = share + _FEWEST_DENSE
    least_share = max(1.5 * share, useful_share)
    excess_left = excess
    more: list[str] = []
    for unit in sorted(costs, key=lambda unit: -costs[unit] / share_of(unit, sizes)):
        next_share = share + share_of(unit, sizes)
        if next_share > _MOST_DENSE or (share >= least_share and excess_left <= 1):
            break
        more += unit
        share = next_share
        cost_left = max(cost_left - costs[unit], 0)
        excess_left = excess * (cost_left / total_cost) ** _POWER
    # A round that can add very little is the last, and is worth its time only if it is expected to succeed.
    if excess_left <= 1 or (share >= useful_share and excess_left <= _HOPELESS):
        return more
    return []
