"""Sparse training without a Trainer: the controller, its recipes, the optimizer hook and distillation."""

import sys

# A `training_args.bin` of the first release looks for its class in these modules. The top level has them.
for _module in ("arguments", "auto"):
    sys.modules[f"{__name__}.{_module}"] = sys.modules[__name__.partition(".")[0]]
