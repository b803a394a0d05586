"""Taking out of each weight's gradient most of the few directions that dominate its layer's inputs.

As in `reconstruct`, Adam then gets further in each step, and one rate suits more models.
"""

from functools import partial

import paddle
from paddle import nn

from ...pruning.calibration.algebra import as_rows, row_weights
from ...pruning.methods.reconstruct.spectrum import Leveller, Spectrum
from ...pruning.sparse_model import SparseModel
from ...runtime.layers import evaluating_with, hooked
from ...runtime.outputs import first_input, real_tokens
from ...runtime.tensors import as_inputs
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
        chosen.weight.register_hook(partial(_levelled, spectrum.leveller(), chosen.axis))

    with (
        paddle.no_grad(),
        evaluating_with(sparse.model, paddle.Tensor.detach),
        hooked(list(unmeasured), measure),
    ):
        sparse.model(**inputs)


def _levelled(leveller: Leveller, axis: int, gradient: paddle.Tensor) -> paddle.Tensor:
    with paddle.no_grad(), paddle.amp.auto_cast(False):
        return leveller.levelled(gradient.astype("float32"), axis).astype(gradient.dtype)
