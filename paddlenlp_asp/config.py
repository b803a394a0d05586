"""The sparsity settings. The flags, the callback's keywords and the command options all derive from them."""

import math
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

from .errors import ASPError, nearest, parse_choice, parse_count, parse_number
from .files import Json
from .masks import Pattern

# The classes are given by name, because the commands read these tables without importing Paddle.
CALIBRATED_METHODS = {
    "wanda": "paddlenlp_asp.pruning.methods.wanda:Wanda",
    "sparsegpt": "paddlenlp_asp.pruning.methods.sparsegpt:SparseGPT",
    "reconstruct": "paddlenlp_asp.pruning.methods.reconstruct:Reconstruct",
}
RECIPES = {
    "fixed": "paddlenlp_asp.training.recipes.fixed:FixedMasks",
    "retrain": "paddlenlp_asp.training.recipes.retrain:Retrain",
    "sr_ste": "paddlenlp_asp.training.recipes.sr_ste:SRSTE",
}
METHODS = ("magnitude", *CALIBRATED_METHODS)
# About a thousand sentences, or 48 windows of 512 tokens.
CALIBRATION_TOKENS = 24576
DTYPES = ("float32", "float16", "bfloat16")


def flag(default: object, description: str) -> Any:
    """Declare a field of a script's argument class.

    Args:
        default: Its value where neither the config nor a flag gives one.
        description: Its text in `--help`.

    Returns:
        The dataclass field.
    """
    return field(default=default, metadata={"help": description})


def _count_or_none(name: str, value: object) -> int | None:
    return None if value is None else parse_count(name, value)


def _boolean(name: str, value: object) -> bool:
    if value not in (True, False, None):
        raise ASPError(f"{name} must be true or false, not {value!r}.")
    return bool(value)


def _model_name(name: str, value: object) -> str | None:
    if value is not None and not isinstance(value, (str, os.PathLike)):
        raise ASPError(f"{name} takes a model's folder or hub name, not {type(value).__name__}.")
    return os.fspath(value) if value else None


def _step(name: str, value: str | float) -> float:
    try:
        step = float(value)
    except (TypeError, ValueError):
        step = math.nan
    if not (0 <= step < 1 or (step >= 1 and step.is_integer())):
        raise ASPError(f"{name} must be a number of steps or a fraction of the run below 1, not {value!r}.")
    return step


def _globs(name: str, value: str | Iterable[str] | None) -> tuple[str, ...]:
    """Split one text, or several, into globs at the commas and spaces."""
    if value is None:
        return ()
    try:
        text = value if isinstance(value, str) else " ".join(value)
    except TypeError:
        raise ASPError(
            f"{name} takes globs on state_dict names, such as '*.pooler.*', not {value!r}."
        ) from None
    # A comma inside brackets belongs to the glob.
    return tuple(re.findall(r"(?:\[[^\]]*\]|[^,\s])+", text))


def _setting(default: object, parse: Callable[..., object]) -> Any:
    """Return a field of `ASPConfig`, whose value `parse(name, value)` checks and converts."""
    return field(default=default, metadata={"parse": parse})


@dataclass(frozen=True)
class ASPConfig:
    """Validated settings. Build it with `parse`. `ASPTrainingArguments` describes each, as `asp_<name>`."""

    pattern: Pattern = "2:4"  # type: ignore[assignment]
    mask_algo: str = "mask_1d"
    method: str = _setting("auto", partial(parse_choice, ("auto", *METHODS)))
    recipe: str = _setting("fixed", partial(parse_choice, RECIPES))
    start_step: float = _setting(0, _step)
    include: tuple[str, ...] = _setting(None, _globs)
    exclude: tuple[str, ...] = _setting(None, _globs)
    calibration_samples: int | None = _setting(None, _count_or_none)
    decay: float = _setting(2.0, partial(parse_number, least=0))
    retrain_length: float = _setting(2.0, parse_number)
    distill: bool = _setting(False, _boolean)
    teacher: str | None = _setting(None, _model_name)
    distill_on: str = _setting("data", partial(parse_choice, ("data", "own_text", "both")))
    distill_weight: float = _setting(0.5, partial(parse_number, least=0, most=1))

    @classmethod
    def parse(cls, **settings: Any) -> "ASPConfig":
        """Check and convert a user's settings, and give the others their defaults."""
        for name in settings:
            if name in ("n", "m"):
                raise ASPError("Give N and M as one setting, such as pattern='2:4'.")
            if name not in DEFAULTS:
                raise ASPError(f"Unknown setting {name!r}.{nearest(name, DEFAULTS)}")
        values = DEFAULTS | settings
        pattern = Pattern.parse(values["pattern"], values["mask_algo"])
        for setting in fields(cls):
            parse = setting.metadata.get("parse")
            if parse:
                values[setting.name] = parse(setting.name, values[setting.name])
        if values["recipe"] == "retrain" and values["start_step"]:
            raise ASPError("retrain prunes at the end of the dense run, so it takes no start_step.")
        values["distill"] |= bool(values["teacher"])
        values.update(pattern=pattern, mask_algo=pattern.algo)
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
        if self.method != "auto":
            return self
        return replace(self, method="reconstruct" if trained else "magnitude")

    def pattern_settings(self) -> Json:
        """Return the settings that say which weights have which pattern."""
        return {
            "pattern": str(self.pattern),
            "mask_algo": self.mask_algo,
            "include": sorted(self.include),
            "exclude": sorted(self.exclude),
        }

    def steps_in_all(self, max_steps: int) -> int:
        """Return how many steps a run takes that would take `max_steps` if it were dense."""
        if not self.retrains:
            return max_steps
        return max_steps + max(round(self.retrain_length * max_steps), 1)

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


DEFAULTS: Json = {setting.name: setting.default for setting in fields(ASPConfig)}
PATTERN_SETTINGS = ("pattern", "mask_algo", "include", "exclude")
