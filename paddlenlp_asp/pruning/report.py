"""What was pruned, what was not, and why."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..metadata import without_indices


@dataclass(frozen=True)
class WeightReport:
    """The decision for one weight, with its `state_dict` name and its shape in the full model."""

    name: str
    shape: tuple[int, ...]
    reason: str | None = None
    """Why the weight stays dense, or None if it is pruned."""
    axis: int = 0
    """The reduction axis, along which the groups of M run."""

    @property
    def pruned(self) -> bool:
        return self.reason is None


@dataclass(frozen=True)
class PruneReport:
    """One entry for each parameter of two or more dimensions. It prints as a table."""

    pattern: str
    weights: tuple[WeightReport, ...]

    @property
    def pruned(self) -> list[str]:
        """The `state_dict` names of the pruned weights."""
        return [weight.name for weight in self.weights if weight.pruned]

    @property
    def skipped(self) -> dict[str, str]:
        """For each weight that stays dense, the reason."""
        return {weight.name: weight.reason for weight in self.weights if weight.reason}

    def __iter__(self) -> Iterator[WeightReport]:
        return iter(self.weights)

    def __str__(self) -> str:
        # Repeated blocks share a row, so that the table stays short for any depth.
        alike = defaultdict(list)
        for weight in self.weights:
            alike[without_indices(weight.name), weight.shape, weight.reason].append(weight.name)
        rows = [("weight", "count", "shape", "status")]
        for (shared_name, shape, reason), names in alike.items():
            name = shared_name if len(names) > 1 else names[0]
            status = f"skipped: {reason}" if reason else "pruned"
            rows.append((name, str(len(names)), "x".join(map(str, shape)), status))
        title = f"{self.pattern} sparsity: {len(self.pruned)} weights pruned, {len(self.skipped)} skipped"
        return f"{title}\n{table(rows)}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as lines of text, with the columns aligned on the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
