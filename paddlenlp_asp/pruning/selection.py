"""Which weights of a model are pruned, and along which axis."""

from collections import defaultdict
from collections.abc import Sequence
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
from ..masks import Pattern
from ..metadata import Metadata, find_config
from ..parallel.mesh import is_on_this_rank
from ..parallel.split import ModelSplit
from .names import check_globs, dense_by_name, first_match
from .report import PruneReport, WeightReport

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


@dataclass(frozen=True)
class Candidate:
    """A parameter of two or more dimensions. `axis` is its reduction axis."""

    name: str
    weight: paddle.Tensor
    axis: int
    reason: str | None
    layers: tuple[nn.Layer, ...]
    """The layers that own it, which are several if it is tied."""

    @property
    def is_linear(self) -> bool:
        layer = self.layers[0]
        return len(self.layers) == 1 and isinstance(layer, _LINEAR) and self.weight is layer.weight


def select(
    model: nn.Layer, settings: ASPConfig, split: ModelSplit, checks: bool = True
) -> tuple[list[Candidate], PruneReport]:
    """Return the weights on this rank, and the report of the full model. Raise if the settings do not fit."""
    candidates, names, findings = find_candidates(model, settings, split), names_by_id(model), []
    for found in candidates:
        entry = WeightReport(found.name, split.full_shape(found.weight), found.reason, found.axis)
        conflict = (
            None if found.reason else split.conflict(found.name, found.weight, found.axis, settings.pattern)
        )
        findings.append((entry, names[id(found.weight)], conflict))

    findings = split.gather_from_stages(findings)
    report = PruneReport(str(settings.pattern), tuple(entry for entry, _, _ in findings))
    if checks:
        check_report(report, [name for _, aliases, _ in findings for name in aliases], settings)
        if conflict := next((conflict for _, _, conflict in findings if conflict), None):
            raise ASPError(conflict)
    return [found for found in candidates if is_on_this_rank(found.weight)], report


def find_candidates(model: nn.Layer, settings: ASPConfig, split: ModelSplit) -> list[Candidate]:
    """Decide which matrices are pruned. Unlike `select`, it checks nothing and is not collective."""
    names, owners, heads = names_by_id(model), _owners(model), _head_parameters(model)
    candidates, routers = [], _router_weights(model)
    for weight in model.parameters():
        aliases = names.get(id(weight))
        if not aliases or weight.ndim < 2:
            continue
        layers = owners[id(weight)]
        axis = reduction_axis(layers[0])
        if glob := first_match(settings.exclude, aliases):
            reason = f"excluded by {glob}"
        elif first_match(settings.include, aliases):
            reason = None
        elif id(weight) in routers:
            reason = "router"
        else:
            reason = _dense_by_default(weight, aliases[0], layers, id(weight) in heads)
        reason = reason or _unsupported(weight, split.full_shape(weight), axis, settings.pattern)
        candidates.append(Candidate(aliases[0], weight, axis, reason, tuple(layers)))
    return candidates


def recorded_in(metadata: Metadata, model: nn.Layer, candidates: list[Candidate]) -> list[Candidate]:
    """Return the `candidates` that `metadata` says are pruned. The model may since have got another head."""
    prefix, names = find_config(model)[0] + ".", [found.name for found in candidates]
    # An export has no list of weights, and its globs are in Hugging Face's names.
    globs_apply = all(first_match((glob,), names) for glob in metadata.settings.exclude)

    def is_recorded(found: Candidate) -> bool:
        recorded = metadata.of_weight(found.name.removeprefix(prefix))
        return (globs_apply and not found.reason) if recorded is None else isinstance(recorded, int)

    return list(filter(is_recorded, candidates))


def names_by_id(model: nn.Layer) -> dict[int, list[str]]:
    """Return the `state_dict` names of each tensor, which are several if it is tied."""
    names = defaultdict(list)
    for name, tensor in model.state_dict().items():
        names[id(tensor)].append(name)
    return names


def _owners(model: nn.Layer) -> dict[int, list[nn.Layer]]:
    owners = defaultdict(list)
    for layer in model.sublayers(include_self=True):
        for parameter in layer.parameters(include_sublayers=False):
            owners[id(parameter)].append(layer)
    return owners


def _head_parameters(model: nn.Layer) -> set[int]:
    """Return the ids of the parameters that a PaddleNLP task model adds to its backbone."""
    return {
        head
        for layer in model.sublayers(include_self=True)
        if isinstance(layer, PretrainedModel) and isinstance(layer.base_model, PretrainedModel)
        for head in set(map(id, layer.parameters())) - set(map(id, layer.base_model.parameters()))
    }


def _router_weights(model: nn.Layer) -> set[int]:
    """Return the ids of the weights that lie beside a list of experts, and have an output for each."""
    return {
        id(child.weight)
        for layer in model.sublayers(include_self=True)
        if isinstance(experts := getattr(layer, "experts", None), nn.LayerList)
        for child in layer.children()
        if isinstance(child, _LINEAR) and child.weight.shape[-1] == len(experts)
    }


def reduction_axis(layer: nn.Layer) -> int:
    """Return the axis of a layer's weight along which the groups of M run."""
    # An embedding is multiplied only as a tied LM head, over its hidden axis.
    if isinstance(layer, (*_CONVOLUTION, *_EMBEDDING, TransposedLinear)):
        return 1
    return int(bool(getattr(layer, "transpose_weight", False) or getattr(layer, "transpose_y", False)))


def _dense_by_default(weight: paddle.Tensor, name: str, layers: list[nn.Layer], head: bool) -> str | None:
    if any(isinstance(layer, _EMBEDDING) for layer in layers):
        return "embedding"
    if len(layers) > 1:
        return "tied weight"
    if reason := dense_by_name(name):
        return reason
    if head:
        return "task head"
    layer = layers[0]
    is_standard = isinstance(layer, (*_LINEAR, *_CONVOLUTION, *_TRANSPOSED_CONVOLUTION))
    return None if is_standard and weight is layer.weight else "not a Linear or convolution weight"


def _unsupported(weight: paddle.Tensor, shape: Sequence[int], axis: int, pattern: Pattern) -> str | None:
    return pattern.shape_problem(shape, axis) if weight.is_floating_point() else "not floating point"


def check_report(report: PruneReport, names: list[str], settings: ASPConfig) -> None:
    check_globs(names, settings)
    if not report.pruned:
        reasons = first_few(f"{name} ({reason})" for name, reason in report.skipped.items())
        raise ASPError(
            f"The model has nothing to prune to {report.pattern}: "
            + (f"skipped {reasons}." if reasons else "it has no Linear or convolution weight.")
        )
