"""The parts of sparse training that need no Trainer: the optimizer hook, the recipes and distillation."""

import sys

# A `training_args.bin` of the first release looks for its class in these two modules, which have since
# moved. The top level of the package has both classes.
sys.modules["paddlenlp_asp.training.arguments"] = sys.modules["paddlenlp_asp"]
sys.modules["paddlenlp_asp.training.auto"] = sys.modules["paddlenlp_asp"]
