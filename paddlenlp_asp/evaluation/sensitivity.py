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
from ..pruning.sparse_model import SparseModel
from ..runtime.layers import hooked
from ..runtime.offload import fetched
from ..runtime.patching import replaced
from ..tasks.base import Task
from .comparison import Batch, Comparison, predict


def layer_costs(
    dense: PretrainedModel, pruned: SparseModel, task: Task, batches: list[Batch]
) -> list[dict[str, Any]]:
    """Return the name, the glob and the cost of each pruned weight, with the highest cost first."""
    if (originals := dense.state_dict()).keys() != pruned.model.state_dict().keys():
        raise ASPError("--layers needs models with the same weights, and only one has fused layers.")
    changed = [
        chosen
        for chosen in pruned.chosen
        if not np.array_equal(to_host(chosen.weight), to_host(originals[chosen.name]))
    ]
    comparisons = {chosen.name: Comparison(task) for chosen in changed}
    with tqdm(desc="Measuring layers", total=len(batches) * len(changed), unit=" passes") as progress:
        for batch in batches:
            outputs: list[tuple[nn.Layer, Any]] = []
            with hooked(_blocks(dense), lambda block, *call, found=outputs: found.append((block, call[-1]))):
                wanted = predict(dense, batch)
            for chosen in changed:
                original = originals[chosen.name]

                def provide(weight: Any, original: Any = original, pruned: Any = chosen.weight) -> Any:
                    return fetched(pruned if weight is original else weight)

                with _skipping_blocks_before(original, outputs):
                    comparisons[chosen.name].add(batch, wanted, predict(dense, batch, provide))
                progress.update()
    costs = [
        {"name": name, "glob": escape(name), task.measure: cost.distance()}
        for name, cost in comparisons.items()
    ]
    return sorted(costs, key=itemgetter(task.measure), reverse=True)


def _blocks(model: nn.Layer) -> list[nn.Layer]:
    """Return the members of the outermost list of layers."""
    return next((list(layer) for layer in model.sublayers() if isinstance(layer, nn.LayerList)), [])


@contextmanager
def _skipping_blocks_before(weight: paddle.Tensor, outputs: list[tuple[nn.Layer, Any]]) -> Iterator[None]:
    """Have the blocks that run before `weight` is used repeat their `outputs`, which halves the work."""
    uses = [any(weight is own for own in block.parameters()) for block, _ in outputs]
    ran_once = len({id(block) for block, _ in outputs}) == len(outputs)
    with ExitStack() as stack:
        for block, output in outputs[: uses.index(True)] if ran_once and any(uses) else ():
            stack.enter_context(replaced(block, "forward", lambda *_, output=output, **__: output))
        yield
