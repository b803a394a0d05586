"""Which pruned layers hurt most: each is put into the dense model alone, and the outputs are compared."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from glob import escape
from operator import itemgetter

import numpy as np
import paddle
from paddle import nn
from paddlenlp.transformers import PretrainedModel
from tqdm import tqdm

from ..errors import ASPError
from ..files import Json
from ..masks.arrays import to_host
from ..metadata import model_metadata, settings_of
from ..pruning.attention import attentions_in
from ..pruning.sparse_model import SparseModel
from ..runtime.layers import blocks_of, hooked
from ..runtime.offload import fetched
from ..runtime.patching import replaced
from ..scoring.comparison import Comparison, predict
from ..tasks.base import Outputs, Task
from ..tasks.batches import Batch, in_batches
from ..tasks.sample_maker import Sample

_Unit = tuple[str, ...]
"""The names of weights that can only be pruned together."""
_BlockCall = tuple[nn.Layer, object]
"""A block, and what it has returned."""


def layer_costs(
    dense: PretrainedModel, pruned: PretrainedModel, task: Task, samples: list[Sample]
) -> list[Json]:
    """Return the name, the glob and the cost of each pruned weight, with the highest cost first.

    Value and output projections that were rotated go in together, and share their cost. `unit` names both.
    """
    dense_weights = dense.state_dict()
    pruned_weights = pruned.state_dict()
    if dense_weights.keys() != pruned_weights.keys():
        raise ASPError("--layers needs models with the same weights, and only one has fused layers.")
    comparisons = {unit: Comparison(task) for unit in _changed_units(dense, pruned)}
    batches = in_batches(samples)
    with tqdm(desc="Measuring layers", total=len(batches) * len(comparisons), unit=" passes") as progress:
        for batch in batches:
            wanted, calls = _predict_and_record(dense, batch)
            for unit, comparison in comparisons.items():
                replacements = {dense_weights[name]: pruned_weights[name] for name in unit}
                with _skipping_blocks_before(dense_weights[unit[0]], calls):
                    comparison.add(batch, wanted, predict(dense, batch, partial(_fetch, replacements)))
                progress.update()
    costs = [
        {"name": name, "glob": escape(name), task.measure: comparison.distance(), "unit": list(unit)}
        for unit, comparison in comparisons.items()
        for name in unit
    ]
    return sorted(costs, key=itemgetter(task.measure), reverse=True)


def _changed_units(dense: PretrainedModel, pruned: PretrainedModel) -> list[_Unit]:
    """Return the pruned weights that differ between the two models, each alone or as a rotated pair."""
    sparse = SparseModel(pruned, settings_of(model_metadata(pruned), {}), checks=False)
    dense_weights = dense.state_dict()
    names = {}
    for chosen in sparse.chosen:
        original = dense_weights[chosen.name]
        if not np.array_equal(to_host(chosen.weight), to_host(original)):
            names[original] = chosen.name
    pairs = []
    if sparse.rotated:
        for attention in attentions_in(dense):
            pair = [attention.value.weight, attention.output.weight]
            if names.keys() >= set(pair):
                pairs.append(tuple(map(names.pop, pair)))
    return pairs + [(name,) for name in names.values()]


def _fetch(replacements: dict[paddle.Tensor, paddle.Tensor], weight: paddle.Tensor) -> paddle.Tensor:
    return fetched(replacements.get(weight, weight))


def _predict_and_record(model: PretrainedModel, batch: Batch) -> tuple[Outputs, list[_BlockCall]]:
    """Return the model's outputs, and the calls of its blocks in their order."""
    calls = []
    with hooked(blocks_of(model), lambda block, args, kwargs, output: calls.append((block, output))):
        return predict(model, batch), calls


@contextmanager
def _skipping_blocks_before(weight: paddle.Tensor, calls: list[_BlockCall]) -> Iterator[None]:
    """Have the blocks that run before `weight` is used repeat their outputs, which halves the work."""
    uses_weight = [weight in set(block.parameters()) for block, _ in calls]
    each_ran_once = len(dict(calls)) == len(calls)
    with ExitStack() as stack:
        if each_ran_once and any(uses_weight):
            for block, output in calls[: uses_weight.index(True)]:
                stack.enter_context(replaced(block, "forward", _returning(output)))
        yield


def _returning(output: object) -> Callable[..., object]:
    """Return a function that returns `output`, whatever its arguments."""
    return lambda *_, **__: output
