"""Work on logits goes in chunks of rows: in fp32, 4,096 tokens of Llama 3 take 2 GiB for each temporary."""

from collections.abc import Iterator

_CHUNKS = 16
# Smaller chunks would save nothing worth the calls, and larger ones are no faster.
_FEWEST_VALUES, _MOST_VALUES = 1 << 16, 1 << 24


def row_chunks(rows: int, width: int) -> Iterator[slice]:
    """Cut a `[rows, width]` matrix into runs of rows of about a sixteenth of it each."""
    values = min(max(rows * width // _CHUNKS, _FEWEST_VALUES), _MOST_VALUES)
    step = max(values // width, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))
