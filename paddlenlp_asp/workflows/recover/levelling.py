"""Taking out of each weight's gradient most of the few directions that dominate its layer's inputs.

As in `reconstruct`, Adam then gets further in each step, and one rate suits more models.
"""

from functools import partial
from typing import Any

import paddle
from paddle import nn

from ...pruning.calibration.algebra import as_array, row_weights
from ...pruning.methods.reconstruct.spectrum import Spectrum
from ...pruning.sparse_model import SparseModel
from ...runtime.layers import evaluating_with, hooked
from ...runtime.outputs import first_input, real_tokens
from ...runtime.tensors import as_inputs, as_tensor


def level_gradients(sparse: SparseModel, batch: dict[str, Any]) -> None:
    """Find the directions on one batch, and level the gradients of the pruned Linear weights from now on."""
    inputs = as_inputs(batch)
    real = real_tokens(inputs, None)
    waiting = {id(chosen.layers[0]): chosen for chosen in sparse.chosen if chosen.is_linear}

    def measure(layer: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        states = first_input(args, kwargs)
        if 0 not in states.shape and (chosen := waiting.pop(id(layer), None)):
            rows = states[real] if states.shape[:-1] == real.shape else states.reshape([-1, states.shape[-1]])
            with paddle.amp.auto_cast(False):
                values = as_array(rows)
                spectrum = Spectrum.strongest_in(values * row_weights(values) ** 0.5)
            chosen.weight.register_hook(partial(_levelled, spectrum, chosen.axis))

    layers = [chosen.layers[0] for chosen in waiting.values()]
    with paddle.no_grad(), evaluating_with(sparse.model, paddle.Tensor.detach), hooked(layers, measure):
        sparse.model(**inputs)


def _levelled(inputs: Spectrum, axis: int, gradient: paddle.Tensor) -> paddle.Tensor:
    with paddle.no_grad(), paddle.amp.auto_cast(False):
        result = inputs.levelled(as_array(gradient.T if axis else gradient)) * inputs.scales[:, None]
        return as_tensor(result.T if axis else result).astype(gradient.dtype)
