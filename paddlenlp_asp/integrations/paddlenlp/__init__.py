"""The plugin for PaddleNLP's Trainer.

- `arguments.py` has the flags, and `callback.py` and `trainer.py` the two ways to turn sparsity on.
- `mixin.py` overrides the Trainer's methods for a run, a step and a save.
- `sparse_run.py` decides when to prune, and runs the recipe.
"""

# It checks the versions, before an import from another release of PaddleNLP can fail.
from ... import patches as patches
