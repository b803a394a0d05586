"""An ordinary twin of a model whose parallel layout lets no rank run it block by block, or write text.

The twin is PaddleNLP's plain class for the same config, and has no weights of its own. It reads each from the
rank that holds it, when it is used, and writes there too. So every rank can run all blocks, on samples of any
length, with room for only one of them. Only tensor parallel stays as it is in the split model.
"""

import copy
from itertools import chain

import paddle
from paddle import Tensor, distributed, nn
from paddlenlp import transformers
from paddlenlp.transformers import PretrainedConfig, PretrainedModel

from ..lora.masking import base_of
from ..metadata import config_of
from ..parallel.layout import Layout
from ..parallel.mesh import as_distributed, is_on_this_rank, own_block
from ..parallel.split import mode_without_blocks
from ..pruning.selection import names_by_tensor
from ..pruning.sparse_model import SparseModel
from ..runtime.layers import Provide
from ..runtime.offload import build_without_weights, share_buffers
from ..runtime.ranks import all_gather_objects
from ..runtime.tensors import has_distributed_weights, whole
from .config import is_stock, plain_name
from .families import fix_arithmetic


def unsplit(sparse: SparseModel, provide: Provide | None = None) -> tuple[SparseModel, Provide]:
    """Return the model, or its twin if it needs one and can have one, and how to read that one's weights.

    `provide` gives other values for the weights of `sparse`, such as a teacher's. All of it is collective.
    """
    model = base_of(sparse.model)
    layout = sparse.layout()
    provide = provide or layout.full
    if not (mode_without_blocks(model) and is_stock(model)):
        return sparse, provide
    with paddle.utils.unique_name.guard():
        plain = build_without_weights(plain_class(model), plain_config(model))
    fix_arithmetic(plain)
    share_buffers(plain)
    twin = _Twin.as_recorded(plain, sparse.metadata())
    twin.source = _SplitWeights(sparse, plain, layout, provide)
    return twin, twin.source.full


def plain_class(model: PretrainedModel) -> type[PretrainedModel]:
    """Return the ordinary class for one of pipeline or semi-auto parallel, and any other class as it is."""
    # A class of the user's may have the name of one of PaddleNLP's.
    return getattr(transformers, plain_name(model), type(model)) if is_stock(model) else type(model)


def plain_config(model: PretrainedModel) -> PretrainedConfig:
    """Return a copy of the config, for a model whose weights have the shapes of this one's."""
    config = copy.deepcopy(config_of(model))
    config.update({"sequence_parallel": False, "sep_parallel_degree": 1, "context_parallel_degree": 1})
    if has_distributed_weights(model):
        # The classes of semi-auto parallel tie no weights.
        config.update({"tensor_parallel_degree": 1, "tie_word_embeddings": False})
    return config


class _SplitWeights(Layout):
    """The layout of a twin, whose weights live in the split model."""

    def __init__(self, sparse: SparseModel, twin: nn.Layer, layout: Layout, provide: Provide) -> None:
        self._layout = layout
        self._provide = provide
        self._split = sparse.split
        state = base_of(sparse.model).state_dict()
        self._own = {name: weight for name, weight in state.items() if is_on_this_rank(weight)}
        held = [(name, (distributed.get_rank(), str(weight.dtype))) for name, weight in self._own.items()]
        self._holders = dict(chain(*all_gather_objects(held, sparse.split.pipeline)))
        # A stage may have a tied weight under any of its names.
        self._names = {
            weight: max(names, key=self._holders.__contains__)
            for weight, names in names_by_tensor(twin).items()
        }

    def full(self, weight: Tensor) -> Tensor:
        name = self._names[weight]
        holder, dtype = self._holders[name]
        own = self._own.get(name)
        if own is None:
            value = paddle.empty(weight.shape, dtype.removeprefix("paddle."))
        else:
            value = whole(as_distributed(self._provide(own), own)).detach()
        if self._split.pipeline or self._split.meshes:
            distributed.broadcast(value, holder, self._split.pipeline)
        return value

    def write(self, weight: Tensor, values: Tensor) -> None:
        own = self._own.get(self._names[weight])
        if own is not None:
            self._layout.write(own, own_block(values, own))


class _Twin(SparseModel):
    source: _SplitWeights

    def layout(self) -> Layout:
        return self.source
