"""A model that gives a score, as a reranker does for a query and a passage."""

import numpy as np

from .base import Outputs, Task, Tokens, Values


class Score(Task):
    measure = "squared_error"
    wants_pairs = True

    def compare(self, dense: Outputs, pruned: Outputs, tokens: Tokens) -> Values:
        return {"pairs": np.stack([tokens.without_padding(side[0]).ravel() for side in (dense, pruned)], 1)}

    def scores(self, values: Values) -> dict[str, float]:
        dense, pruned = values["pairs"].T.astype(float)
        scores = {"squared_error": float(np.square(dense - pruned).mean())}
        if dense.std() and pruned.std():
            scores["correlation"] = float(np.corrcoef(dense, pruned)[0, 1])
        return scores
