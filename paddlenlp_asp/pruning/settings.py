"""The `asp_*` settings, checked once."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..errors import ASPError, nearest
from ..masks import Pattern

DEFAULTS: dict[str, Any] = {
    "pattern": "2:4",
    "mask_algo": "mask_1d",
    "method": "magnitude",
    "recipe": "fixed",
    "start_step": 0,
    "include": None,
    "exclude": None,
}
_CHOICES = {"method": ("magnitude",), "recipe": ("fixed",)}


@dataclass(frozen=True)
class Settings:
    pattern: Pattern
    method: str
    recipe: str
    start_step: float
    include: tuple[str, ...]
    exclude: tuple[str, ...]

    @classmethod
    def parse(cls, **given: Any) -> "Settings":
        if given.keys() & {"n", "m"}:
            raise ASPError("Give N and M as one setting, such as pattern='2:4'.")
        for name in given.keys() - DEFAULTS.keys():
            raise ASPError(f"Unknown setting {name!r}.{nearest(name, DEFAULTS)}")
        values = DEFAULTS | given
        return cls(
            pattern=Pattern.parse(values["pattern"], values["mask_algo"]),
            method=_choice("method", values["method"]),
            recipe=_choice("recipe", values["recipe"]),
            start_step=_start_step(values["start_step"]),
            include=_globs("include", values["include"]),
            exclude=_globs("exclude", values["exclude"]),
        )

    def as_record(self) -> dict[str, Any]:
        """The settings that say which weights have which pattern."""
        return {
            "pattern": str(self.pattern),
            "mask_algo": self.pattern.algo,
            "include": sorted(self.include),
            "exclude": sorted(self.exclude),
        }

    def dense_steps(self, max_steps: int) -> int:
        """How many steps of a run of `max_steps` come before pruning."""
        if self.start_step < 1:
            return min(round(self.start_step * max_steps), max(max_steps - 1, 0))
        if self.start_step >= max_steps:
            raise ASPError(
                f"asp_start_step is {self.start_step:.0f}, but the run ends after {max_steps} steps, so it "
                "would stay dense. Lower it, or give a share of the run such as 0.3."
            )
        return int(self.start_step)


def _choice(name: str, value: Any) -> str:
    text = str(value).strip()
    if text not in _CHOICES[name]:
        raise ASPError(f"Unknown {name} {value!r}: choose from {', '.join(_CHOICES[name])}.")
    return text


def _start_step(value: Any) -> float:
    try:
        step = float(value)
    except (TypeError, ValueError):
        step = math.nan
    if not (0 <= step < 1 or (step >= 1 and step.is_integer())):
        raise ASPError(f"start_step must be a number of steps or a share of the run below 1, not {value!r}.")
    return step


def _globs(name: str, value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    entries = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(entry, str) for entry in entries):
        raise ASPError(f"{name} takes globs on state_dict names, such as '*.pooler.*', not {value!r}.")
    # A comma inside brackets belongs to the glob.
    return tuple(glob for entry in entries for glob in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", entry))
