"""Telling trained weights from newly initialised ones, which have nothing that calibration could keep."""

import paddle

from ..metadata import config_of
from ..parallel.mesh import is_on_this_rank
from ..runtime.tensors import size_of
from .sparse_model import SparseModel

# A matrix whose values are this many times as large as the initialiser's did not come from it.
_LARGER_THAN_INITIAL = 1.5


def why_trained(sparse: SparseModel) -> str | None:
    """Return the sign that the model is trained, or None if it is certainly new. It is collective.

    Most loaders leave no trace, so the values decide: a norm's weight and a bias start as one repeated
    value, and the first update ends that.
    """
    if any(hasattr(layer, "asp_extras") for layer in sparse.model.sublayers(include_self=True)):
        return "its weights were loaded"
    layout = sparse.layout()
    # One finding for each weight that shows anything.
    is_initial = []
    for weight in sparse.model.parameters():
        if weight.ndim == 1 and is_on_this_rank(weight):
            values = layout.full(weight).detach().astype("float32")
            if values.min() != values.max():
                is_initial.append(False)
            # Training could not have changed a frozen vector, so its being constant shows nothing.
            elif size_of(values) > 1 and not weight.stop_gradient:
                is_initial.append(True)
    linears = [chosen.weight for chosen in sparse.chosen if chosen.is_linear]
    if linears and _is_too_large(layout.full(linears[0]), config_of(sparse.model)):
        is_initial.append(False)
    is_initial = sparse.split.gather_from_all(is_initial)
    if not is_initial:
        return "nothing shows that its weights are new"
    if not all(is_initial):
        return "its weights do not have their initial values"
    return None


def _is_too_large(matrix: paddle.Tensor, config: object) -> bool:
    initial_std = getattr(config, "initializer_range", None)
    if not initial_std:
        return False
    # Some layers ignore the config, and keep Paddle's Xavier initialiser.
    initial_std = max(initial_std, (2 / sum(matrix.shape)) ** 0.5)
    return float(matrix.detach().astype("float32").std()) > _LARGER_THAN_INITIAL * initial_std
