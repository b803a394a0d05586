"""The sparsity settings. The flags, the callback's keywords and the command options all derive from them."""

import math
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from numbers import Real
from typing import Any

from .errors import ASPError, nearest, parse_choice
from .masks import Pattern

# The classes are given by name, because the commands read these tables without importing Paddle.
CALIBRATED_METHODS = {
    "wanda": "paddlenlp_asp.pruning.methods.wanda:Wanda",
    "sparsegpt": "paddlenlp_asp.pruning.methods.sparsegpt:SparseGPT",
    "reconstruct": "paddlenlp_asp.pruning.methods.reconstruct:Reconstruct",
}
RECIPES = {
    "fixed": "paddlenlp_asp.training.recipes.fixed:FixedMasks",
    "retrain": "paddlenlp_asp.training.recipes.fixed:FixedMasks",
    "sr_ste": "paddlenlp_asp.training.recipes.sr_ste:SRSTE",
}
METHODS = ("magnitude", *CALIBRATED_METHODS)
# About a thousand sentences, or 48 windows of 512 tokens.
CALIBRATION_TOKENS = 24576
DTYPES = ("float32", "float16", "bfloat16")


def flag(default: Any, description: str) -> Any:
    """Return a dataclass field with its help text."""
    return field(default=default, metadata={"help": description})


def _count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if not (isinstance(value, Real) and float(value) >= 1 and float(value).is_integer()):
        raise ASPError(f"{name} must be an integer of at least 1, not {value!r}.")
    return int(float(value))


def _non_negative(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise ASPError(f"{name} must be a number of at least 0, not {value!r}.")
    return float(value)


def _positive(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ASPError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def _share(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise ASPError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return float(value)


def _boolean(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ASPError(f"{name} must be true or false, not {value!r}.")
    return bool(value)


def _model_name(name: str, value: Any) -> str | None:
    if value is not None and not isinstance(value, (str, os.PathLike)):
        raise ASPError(f"{name} takes a model's folder or hub name, not {type(value).__name__}.")
    return os.fspath(value) if value else None


def _step(name: str, value: Any) -> float:
    try:
        step = float(value)
    except (TypeError, ValueError):
        step = math.nan
    if not (0 <= step < 1 or (step >= 1 and step.is_integer())):
        raise ASPError(f"{name} must be a number of steps or a fraction of the run below 1, not {value!r}.")
    return step


def _globs(name: str, value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    entries = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(entry, str) for entry in entries):
        raise ASPError(f"{name} takes globs on state_dict names, such as '*.pooler.*', not {value!r}.")
    # A comma inside brackets belongs to the glob.
    return tuple(glob for entry in entries for glob in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", entry))


def _setting(default: Any, parse: Callable[[str, Any], Any], description: str) -> Any:
    return field(default=default, metadata={"help": description, "parse": parse})


@dataclass(frozen=True)
class ASPConfig:
    """Validated settings. Build it with `parse`. Each field is also the Trainer flag `asp_<name>`."""

    pattern: Pattern = flag("2:4", "N weights kept of every M.")
    mask_algo: str = flag("mask_1d", "mask_1d, or for transposable masks mask_2d_greedy or mask_2d_best.")
    method: str = _setting(
        "auto",
        partial(parse_choice, ("auto", *METHODS)),
        f"One of {', '.join(METHODS)}. auto is reconstruct for trained weights, and magnitude for new ones.",
    )
    recipe: str = _setting("fixed", partial(parse_choice, RECIPES), f"One of {', '.join(RECIPES)}.")
    start_step: float = _setting(0, _step, "Dense steps before pruning. Below 1, a fraction of the run.")
    include: tuple[str, ...] = _setting(None, _globs, "Globs of weights to prune besides the default ones.")
    exclude: tuple[str, ...] = _setting(None, _globs, "Globs of weights to leave dense.")
    calibration_samples: int | None = _setting(
        None, _count, f"Training samples to calibrate on. Default: about {CALIBRATION_TOKENS:,} tokens."
    )
    decay: float = _setting(2.0, _non_negative, "For sr_ste, the weight decay of the pruned weights.")
    retrain_length: float = _setting(2.0, _positive, "For retrain, the sparse steps for each dense one.")
    distill: bool = _setting(False, _boolean, "After pruning, learn from the model as it was just before.")
    teacher: str | None = _setting(None, _model_name, "Learn from this dense model: a folder or a hub name.")
    distill_weight: float = _setting(
        0.5, _share, "The teacher's share of the loss. At 1, no labels are needed."
    )

    @classmethod
    def parse(cls, **given: Any) -> "ASPConfig":
        if given.keys() & {"n", "m"}:
            raise ASPError("Give N and M as one setting, such as pattern='2:4'.")
        if unknown := min(given.keys() - DEFAULTS.keys(), default=None):
            raise ASPError(f"Unknown setting {unknown!r}.{nearest(unknown, DEFAULTS)}")
        values = DEFAULTS | given
        pattern = Pattern.parse(values["pattern"], values["mask_algo"])
        for setting in fields(cls):
            if parse := setting.metadata.get("parse"):
                values[setting.name] = parse(setting.name, values[setting.name])
        if values["recipe"] == "retrain" and values["start_step"]:
            raise ASPError("retrain prunes at the end of the dense run, so it takes no start_step.")
        distill = values["distill"] or bool(values["teacher"])
        values.update(pattern=pattern, mask_algo=pattern.algo, distill=distill)
        return cls(**values)

    @property
    def calibrated(self) -> bool:
        return self.method in CALIBRATED_METHODS

    @property
    def retrains(self) -> bool:
        return self.recipe == "retrain"

    @property
    def needs_no_labels(self) -> bool:
        return self.distill and self.distill_weight == 1

    def with_method_for(self, trained: bool) -> "ASPConfig":
        """Return these settings with a method in the place of `auto`."""
        chosen = "reconstruct" if trained else "magnitude"
        return replace(self, method=chosen) if self.method == "auto" else self

    def pattern_settings(self) -> dict[str, Any]:
        """Return the settings that say which weights have which pattern."""
        globs = {"include": sorted(self.include), "exclude": sorted(self.exclude)}
        return {"pattern": str(self.pattern), "mask_algo": self.mask_algo, **globs}

    def steps_in_all(self, max_steps: int) -> int:
        """Return how many steps a run takes that would take `max_steps` if it were dense."""
        return max_steps + (max(round(self.retrain_length * max_steps), 1) if self.retrains else 0)

    def dense_steps(self, max_steps: int) -> int:
        """Return how many steps of a run of `max_steps` come before pruning."""
        if self.start_step < 1:
            return min(round(self.start_step * max_steps), max(max_steps - 1, 0))
        if self.start_step >= max_steps:
            raise ASPError(
                f"asp_start_step is {self.start_step:.0f}, but the run ends after {max_steps} steps, so it "
                "would stay dense. Lower it, or give a fraction of the run such as 0.3."
            )
        return int(self.start_step)


DEFAULTS: dict[str, Any] = {setting.name: setting.default for setting in fields(ASPConfig)}
PATTERN_SETTINGS = ("pattern", "mask_algo", "include", "exclude")
