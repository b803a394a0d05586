"""The `asp_*` settings, checked once."""

import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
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
    "calibration_samples": 128,
    "decay": 2.0,
    "distill": False,
    "teacher": None,
}
DTYPES = ("float32", "float16", "bfloat16")
METHODS = ("magnitude", "wanda", "sparsegpt", "reconstruct")
TRAINER_ONLY = ("start_step", "calibration_samples", "decay", "distill", "teacher")
_CHOICES = {"method": METHODS, "recipe": ("fixed", "sr_ste")}


@dataclass(frozen=True)
class Settings:
    pattern: Pattern
    method: str
    recipe: str
    start_step: float
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    calibration_samples: int
    decay: float
    distill: bool
    teacher: str | None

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
            calibration_samples=int(
                _number("calibration_samples", values["calibration_samples"], 1, whole=True)
            ),
            decay=_number("decay", values["decay"], 0),
            distill=_switch("distill", values["distill"]) or bool(values["teacher"]),
            teacher=_folder("teacher", values["teacher"]),
        )

    @property
    def calibrated(self) -> bool:
        return self.method != "magnitude"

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


def over(recorded: Settings | None, given: dict[str, Any]) -> dict[str, Any]:
    """`given`, and for the rest what a model was pruned with."""
    return (recorded.as_record() if recorded else {}) | given


def _choice(name: str, value: Any) -> str:
    text, choices = str(value).strip(), _CHOICES[name]
    if text not in choices:
        raise ASPError(f"Unknown {name} {value!r}: choose from {', '.join(choices)}.{nearest(text, choices)}")
    return text


def _number(name: str, value: Any, least: int, whole: bool = False) -> float:
    if not (isinstance(value, Real) and least <= float(value) < math.inf) or (whole and float(value) % 1):
        raise ASPError(f"{name} must be a {'whole ' * whole}number of at least {least}, not {value!r}.")
    return float(value)


def _switch(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ASPError(f"{name} must be true or false, not {value!r}.")
    return bool(value)


def _folder(name: str, value: Any) -> str | None:
    if value is not None and not isinstance(value, (str, os.PathLike)):
        raise ASPError(f"{name} takes a model's folder or hub name, not {type(value).__name__}.")
    return os.fspath(value) if value else None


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
