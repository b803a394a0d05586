"""A warning for a pruned model that trains without its masks."""

import weakref
from functools import partial

import paddle
from paddlenlp.utils.log import logger


class UndecoratedWarning:
    """Warns once, at the first gradient of a pruned weight that no decorated optimizer holds."""

    def __init__(self) -> None:
        self._given = False

    def watch(self, name: str, weight: paddle.Tensor) -> None:
        if not (weight.stop_gradient or hasattr(weight, "asp_watched")):
            weight.asp_watched = True
            # Paddle's hooks are hidden from the garbage collector, so a strong reference would leak.
            weight.register_hook(partial(self._check, name, weakref.ref(weight)))

    def _check(self, name: str, reference: "weakref.ref[paddle.Tensor]", _gradient: paddle.Tensor) -> None:
        weight = reference()
        layout = getattr(weight, "asp_layout", None)
        if not self._given and getattr(weight, "asp_mask", None) and not (layout and layout()):
            self._given = True
            logger.warning(
                f"The pruned weight {name} is being trained without decorate(optimizer) or ASPCallback: "
                "the next optimizer step will make it dense."
            )
