"""Which weights of a model are pruned, and along which axis."""

from collections import defaultdict
from dataclasses import dataclass

import paddle
from paddle import nn
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import sequence_parallel_utils
from paddle.incubate.nn import FusedLinear
from paddlenlp.layers import Linear as TransposedLinear
from paddlenlp.transformers import PretrainedModel

from ..config import ASPConfig
from ..errors import ASPError, first_few
from ..metadata import Metadata, find_config
from ..parallel.split import ModelSplit
from ..runtime.patching import layers_in
from .names import UNKNOWN_KIND, check_globs, dense_by_name, first_match
from .report import PruneReport

_LINEAR = (
    nn.Linear,
    FusedLinear,
    TransposedLinear,
    meta_parallel.ColumnParallelLinear,
    meta_parallel.RowParallelLinear,
    sequence_parallel_utils.ColumnSequenceParallelLinear,
    sequence_parallel_utils.RowSequenceParallelLinear,
)
_CONVOLUTION = (nn.Conv1D, nn.Conv2D, nn.Conv3D)
_TRANSPOSED_CONVOLUTION = (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose)
_EMBEDDING = (nn.Embedding, meta_parallel.VocabParallelEmbedding)


@dataclass(frozen=True, eq=False)
class Candidate:
    """A parameter of two or more dimensions, and the decision whether to prune it."""

    name: str
    weight: paddle.Tensor
    axis: int
    """The reduction axis, along which the groups of M run."""
    reason: str | None
    """Why the weight stays dense, or None if it is pruned."""
    layers: list[nn.Layer]
    """The layers that own it, which are several if it is tied."""
    is_linear: bool
    """Whether it is the weight of one Linear layer. Only such a weight can be calibrated."""

    @property
    def layer(self) -> nn.Layer:
        """The one layer that owns a weight which is not tied."""
        return self.layers[0]


def find_candidates(model: nn.Layer, settings: ASPConfig) -> list[Candidate]:
    """Decide which weights are pruned. It checks nothing, and is not collective."""
    split = ModelSplit.of(model)
    names = names_by_tensor(model)
    owners = _owners(model)
    heads = _head_parameters(model)
    routers = _router_weights(model)
    candidates = []
    for weight in model.parameters():
        if weight not in names or weight.ndim < 2:
            continue
        name = names[weight][0]
        layers = owners[weight]
        axis = reduction_axis(layers[0])
        excluding_glob = first_match(settings.exclude, names[weight])
        if excluding_glob:
            reason = f"excluded by {excluding_glob}"
        elif first_match(settings.include, names[weight]):
            reason = None
        elif weight in routers:
            reason = "router"
        else:
            reason = _dense_by_default(weight, name, layers, is_head=weight in heads)
        if not weight.is_floating_point():
            reason = reason or "not floating point"
        reason = reason or settings.pattern.shape_problem(split.full_shape(weight), axis)
        is_linear = len(layers) == 1 and isinstance(layers[0], _LINEAR) and weight is layers[0].weight
        candidates.append(Candidate(name, weight, axis, reason, layers, is_linear))
    return candidates


def recorded_in(metadata: Metadata, model: nn.Layer, candidates: list[Candidate]) -> list[Candidate]:
    """Return the `candidates` that `metadata` says are pruned. The model may since have got another head."""
    prefix = find_config(model)[0] + "."
    names = [candidate.name for candidate in candidates]
    # An export has no list of weights, and its globs are in Hugging Face's names.
    globs_apply = all(first_match([glob], names) for glob in metadata.settings.exclude)

    def is_recorded(candidate: Candidate) -> bool:
        axis_or_reason = metadata.of_weight(candidate.name.removeprefix(prefix))
        if axis_or_reason is None:
            return globs_apply and not candidate.reason
        return isinstance(axis_or_reason, int)

    return list(filter(is_recorded, candidates))


def check_report(report: PruneReport, names: list[str], settings: ASPConfig) -> None:
    """Raise if a glob matches none of the weights' `names`, or if nothing is pruned."""
    check_globs(names, settings)
    if not report.pruned:
        reasons = first_few(f"{name} ({reason})" for name, reason in report.skipped.items())
        cause = f"skipped {reasons}" if reasons else "it has no Linear or convolution weight"
        raise ASPError(f"The model has nothing to prune to {report.pattern}: {cause}.")


def reduction_axis(layer: nn.Layer) -> int:
    """Return the axis of a layer's weight along which the groups of M run."""
    # An embedding is multiplied only as a tied LM head, over its hidden axis.
    if isinstance(layer, (*_CONVOLUTION, *_EMBEDDING, TransposedLinear)):
        return 1
    if getattr(layer, "transpose_weight", False) or getattr(layer, "transpose_y", False):
        return 1
    return 0


def names_by_tensor(model: nn.Layer) -> dict[paddle.Tensor, list[str]]:
    """Return the `state_dict` names of each tensor, which are several if it is tied."""
    names = defaultdict(list)
    for name, tensor in model.state_dict().items():
        names[tensor].append(name)
    return names


def _owners(model: nn.Layer) -> dict[paddle.Tensor, list[nn.Layer]]:
    owners = defaultdict(list)
    for layer in model.sublayers(include_self=True):
        # A soft prompt's template overrides `parameters`, and takes no argument there.
        for _, parameter in nn.Layer.named_parameters(layer, include_sublayers=False):
            owners[parameter].append(layer)
    return owners


def _head_parameters(model: nn.Layer) -> set[paddle.Tensor]:
    """Return the parameters that a PaddleNLP task model adds to its backbone."""
    heads = set()
    for layer in layers_in(model, PretrainedModel):
        if isinstance(layer.base_model, PretrainedModel):
            heads |= set(layer.parameters()) - set(layer.base_model.parameters())
    return heads


def _router_weights(model: nn.Layer) -> set[paddle.Tensor]:
    """Return the weights that lie beside a list of experts, and have an output for each."""
    routers = set()
    for layer in model.sublayers(include_self=True):
        if isinstance(getattr(layer, "experts", None), nn.LayerList):
            for child in layer.children():
                if isinstance(child, _LINEAR) and child.weight.shape[-1] == len(layer.experts):
                    routers.add(child.weight)
    return routers


def _dense_by_default(weight: paddle.Tensor, name: str, layers: list[nn.Layer], is_head: bool) -> str | None:
    """Return why a weight that no glob names stays dense, or None if it is pruned."""
    if any(isinstance(layer, _EMBEDDING) for layer in layers):
        return "embedding"
    if len(layers) > 1:
        return "tied weight"
    reason = dense_by_name(name)
    if reason:
        return reason
    if is_head:
        return "task head"
    if isinstance(layers[0], _LINEAR + _CONVOLUTION + _TRANSPOSED_CONVOLUTION) and weight is layers[0].weight:
        return None
    return UNKNOWN_KIND
