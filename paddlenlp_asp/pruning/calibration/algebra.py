"""Matrix operations that the pruning methods share.

On a CPU, Paddle's `pow`, `where`, sum over rows and transposed copy are ten times as slow as its plain
arithmetic, so the methods use other operations wherever a matrix is large.
"""

import paddle
from paddle import Tensor


def as_rows(states: Tensor) -> Tensor:
    """Return `states` in float32, with a row for each token. The result may share their memory."""
    return states.detach().astype("float32").reshape([-1, states.shape[-1]])


def column_sums(rows: Tensor) -> Tensor:
    """Return the sum of all `rows`."""
    return paddle.ones([len(rows)], rows.dtype) @ rows


def mean_or_one(squares: Tensor) -> float:
    """Return the mean of `squares` as a divisor: it is 1 if they are all zero."""
    return float(squares.mean()) or 1.0


def row_weights(rows: Tensor, limit: float = 1, real: Tensor | None = None) -> Tensor:
    """Return a column with a weight for each row: 1, or less if its squared length is over `limit` medians.

    The first token of a Llama is a hundred times as long as the others, and would be all that counts. A row
    for which the column `real` is 0 gets 0.
    """
    lengths = rows.square().sum(1, keepdim=True)
    real_lengths = lengths if real is None else lengths[real > 0]
    longest = limit * real_lengths.median() + 1e-30
    weights = longest / lengths.maximum(longest)
    return weights if real is None else weights * real


def masked(values: Tensor, keep: Tensor) -> Tensor:
    """Return `values` with 0.0 where pruned. A plain product would leave -0.0, which means a kept zero."""
    return values * keep.astype(values.dtype) + 0.0
