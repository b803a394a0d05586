"""Taking out of each weight's gradient most of the few directions that dominate its layer's inputs.

As in `reconstruct`, Adam then gets further in each step, and one rate suits more models.
"""

from functools import partial

import paddle
from paddle import nn

from ...pruning.calibration.algebra import as_array, as_rows, row_weights
from ...pruning.methods.reconstruct.spectrum import Spectrum
from ...pruning.sparse_model import SparseModel
from ...runtime.layers import evaluating_with, hooked
from ...runtime.outputs import first_input, real_tokens
from ...runtime.tensors import as_inputs, as_tensor
from ...tasks.sample_maker import Sample


def level_gradients(sparse: SparseModel, batch: Sample) -> None:
    """Find the directions on one batch, and level the gradients of the pruned Linear weights from now on."""
    inputs = as_inputs(batch)
    real: paddle.Tensor = real_tokens(inputs, None)
    unmeasured = {chosen.layer: chosen for chosen in sparse.chosen if chosen.is_linear}

    def measure(layer: nn.Layer, args: tuple[object, ...], kwargs: dict[str, object], _: object) -> None:
        states = first_input(args, kwargs)
        if 0 in states.shape or layer not in unmeasured:
            return
        if states.shape[:-1] == real.shape:
            states = states[real]
        with paddle.amp.auto_cast(False):
            values = as_rows(states)
            spectrum = Spectrum.strongest_in(values * row_weights(values) ** 0.5)
        chosen = unmeasured.pop(layer)
        chosen.weight.register_hook(partial(_levelled, spectrum, chosen.axis))

    with (
        paddle.no_grad(),
        evaluating_with(sparse.model, paddle.Tensor.detach),
        hooked(list(unmeasured), measure),
    ):
        sparse.model(**inputs)


def _levelled(spectrum: Spectrum, axis: int, gradient: paddle.Tensor) -> paddle.Tensor:
    """Level a gradient whose inputs run along `axis`. A `Spectrum` takes them along the first one."""
    with paddle.no_grad(), paddle.amp.auto_cast(False):
        result = spectrum.levelled(as_array(gradient.T if axis else gradient)) * spectrum.scales[:, None]
        return as_tensor(result.T if axis else result).astype(gradient.dtype)
