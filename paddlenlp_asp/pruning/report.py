"""What was pruned, what was not, and why."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..metadata import without_indices


@dataclass(frozen=True)
class WeightReport:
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
        def kind(weight: WeightReport) -> tuple[str, tuple[int, ...], str | None]:
            return without_indices(weight.name), weight.shape, weight.reason

        # Repeated blocks share a row, so that the table stays short for any depth.
        counts = Counter(kind(weight) for weight in self.weights)
        rows = [("weight", "count", "shape", "status")]
        for key, weight in {kind(weight): weight for weight in self.weights}.items():
            status = "pruned" if weight.pruned else f"skipped: {weight.reason}"
            name = key[0] if counts[key] > 1 else weight.name
            rows.append((name, str(counts[key]), "x".join(map(str, weight.shape)), status))
        title = f"{self.pattern} sparsity: {len(self.pruned)} weights pruned, {len(self.skipped)} skipped"
        return f"{title}\n{table(rows)}"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
