"""What a sparsity pattern is, and which shapes can have it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import ASPError, parse_choice

# mask_2d_best is an exact search, whose states grow as (N + 1) ** M.
_LARGEST_M = {"mask_1d": 32, "mask_2d_greedy": 32, "mask_2d_best": 4}


@dataclass(frozen=True)
class Pattern:
    """Keeps `n` weights of every `m`, which `algo` chooses."""

    n: int
    m: int
    algo: str = "mask_1d"

    @classmethod
    def parse(cls, text: str, algo: str) -> "Pattern":
        """Return the pattern that a text such as `2:4` names, or raise if `algo` cannot make it."""
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*:\s*([0-9]{1,9})\s*", str(text))
        if not match or not 0 < int(match[1]) < int(match[2]):
            raise ASPError(f"Unknown pattern {text!r}: write N:M with 0 < N < M, such as '2:4'.")
        algo = parse_choice(_LARGEST_M, "mask_algo", algo)
        pattern = cls(int(match[1]), int(match[2]), algo)
        if pattern.m > _LARGEST_M[algo]:
            remedy = " Use mask_2d_greedy." if pattern.m <= _LARGEST_M["mask_2d_greedy"] else ""
            raise ASPError(f"Pattern {pattern} is too wide: {algo} takes M up to {_LARGEST_M[algo]}.{remedy}")
        return pattern

    def __str__(self) -> str:
        return f"{self.n}:{self.m}"

    @property
    def transposable(self) -> bool:
        """Whether the mask is N:M along both axes."""
        return self.algo != "mask_1d"

    def shape_problem(self, shape: Sequence[int], axis: int) -> str | None:
        """Return why a weight with this reduction axis cannot have the pattern, or None if it can."""
        fewest_dimensions = 2 if self.transposable else 1
        if len(shape) < fewest_dimensions:
            return f"{self.algo} needs more dimensions than {list(shape)}"
        if shape[axis] % self.m:
            return f"input size {shape[axis]} is not a multiple of {self.m}"
        if self.transposable and shape[1 - axis] % self.m:
            return f"output size {shape[1 - axis]} is not a multiple of {self.m}"
        return None
