"""A masked language model."""

import numpy as np

from .base import Task

_MASKED_SHARE = 0.15


class FillMask(Task):
    has_small_output = False

    def prepare_for_training(self, ids: np.ndarray, random: np.random.Generator) -> None:
        # With nothing hidden, the model would only copy its input.
        ids[1:-1][random.random(len(ids[1:-1])) < _MASKED_SHARE] = self.tokenizer.mask_token_id
