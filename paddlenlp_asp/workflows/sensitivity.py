"""Which pruned layers hurt most: each is put into the dense model alone, and the outputs are compared."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from glob import escape
from operator import itemgetter
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddlenlp.transformers import PretrainedModel
from tqdm import tqdm

from ..errors import ASPError
from ..masks.arrays import to_host
from ..pruning.attention import attentions_in
from ..pruning.sparse_model import SparseModel
from ..runtime.layers import blocks_of, hooked
from ..runtime.offload import fetched
from ..runtime.patching import replaced
from ..scoring.comparison import Comparison, predict
from ..tasks.base import Task
from ..tasks.batches import Batch


def layer_costs(
    dense: PretrainedModel, pruned: SparseModel, task: Task, batches: list[Batch]
) -> list[dict[str, Any]]:
    """Return the name, the glob and the cost of each pruned weight, with the highest cost first.

    Value and output projections that were rotated go in together, and share their cost. `unit` names both.
    """
    if (originals := dense.state_dict()).keys() != pruned.model.state_dict().keys():
        raise ASPError("--layers needs models with the same weights, and only one has fused layers.")
    changed = {
        id(originals[chosen.name]): chosen
        for chosen in pruned.chosen
        if not np.array_equal(to_host(chosen.weight), to_host(originals[chosen.name]))
    }
    pairs = [(id(found.value.weight), id(found.output.weight)) for found in attentions_in(dense)]
    units: list[tuple[int, ...]] = [pair for pair in pairs if pruned.rotated and changed.keys() >= set(pair)]
    units += [(key,) for key in changed if not any(key in unit for unit in units)]
    comparisons = {unit: Comparison(task) for unit in units}
    with tqdm(desc="Measuring layers", total=len(batches) * len(units), unit=" passes") as progress:
        for batch in batches:
            outputs: list[tuple[nn.Layer, Any]] = []
            with hooked(blocks_of(dense), lambda block, *call, to=outputs: to.append((block, call[-1]))):
                wanted = predict(dense, batch)
            for unit, comparison in comparisons.items():

                def provide(weight: Any, unit: tuple[int, ...] = unit) -> Any:
                    return fetched(changed[id(weight)].weight if id(weight) in unit else weight)

                with _skipping_blocks_before(originals[changed[unit[0]].name], outputs):
                    comparison.add(batch, wanted, predict(dense, batch, provide))
                progress.update()
    costs = [
        {"name": changed[key].name, "glob": escape(changed[key].name), task.measure: cost.distance()}
        | {"unit": [changed[member].name for member in unit]}
        for unit, cost in comparisons.items()
        for key in unit
    ]
    return sorted(costs, key=itemgetter(task.measure), reverse=True)


@contextmanager
def _skipping_blocks_before(weight: paddle.Tensor, outputs: list[tuple[nn.Layer, Any]]) -> Iterator[None]:
    """Have the blocks that run before `weight` is used repeat their `outputs`, which halves the work."""
    uses = [any(weight is own for own in block.parameters()) for block, _ in outputs]
    ran_once = len({id(block) for block, _ in outputs}) == len(outputs)
    with ExitStack() as stack:
        for block, output in outputs[: uses.index(True)] if ran_once and any(uses) else ():
            stack.enter_context(replaced(block, "forward", lambda *_, output=output, **__: output))
        yield
