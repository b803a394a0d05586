"""Where a run's settings come from: the flags, the callback's keywords, the model and the checkpoint."""

from dataclasses import replace
from pathlib import Path

from paddle import nn
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer.trainer import TRAINING_ARGS_NAME

from ...config import DEFAULTS, ASPConfig
from ...errors import ASPError
from ...files import Json
from ...metadata import Metadata, folder_metadata, model_metadata
from ...pruning.names import first_match
from ...runtime.ranks import all_gather_objects
from ...storage.pickles import plain_attributes


def flags_of(args: TrainingArguments) -> Json:
    """Return the `asp_*` flags without their prefix. Stock arguments give the defaults."""
    return {name: getattr(args, f"asp_{name}", default) for name, default in DEFAULTS.items()}


def run_settings(trainer: Trainer, keywords: Json) -> ASPConfig:
    """Return the settings of a Trainer whose callback has these `keywords`. It is collective."""
    values = flags_of(trainer.args) | keywords
    checkpoint = trainer.asp_resumed_from
    recorded = folder_metadata(checkpoint) if checkpoint else None
    settings = ASPConfig.parse(**values | _inherited_globs(trainer.model, values, recorded))
    if recorded:
        _check_same_pattern(checkpoint, recorded.settings, settings)
    return with_settings_of(checkpoint, settings)


def with_settings_of(checkpoint: str | None, settings: ASPConfig) -> ASPConfig:
    """Fill in the method, the samples and the step of pruning of the checkpoint's run, unless given now.

    So a run that has yet to prune does as it would have done, whatever the defaults were when it began.
    It is collective.
    """
    if not checkpoint:
        return settings
    path = Path(checkpoint, TRAINING_ARGS_NAME)
    names = ("asp", "asp_method", "asp_calibration_samples", "asp_recipe", "asp_start_step")
    own = plain_attributes(path, names) if path.is_file() else {}
    if folder_metadata(checkpoint):
        # It has pruned already, perhaps under a layout in which this run could not.
        own.pop("asp_method", None)
    saved = next(filter(None, all_gather_objects(own)), {})
    if not saved.get("asp"):
        return settings
    method = saved.get("asp_method", "auto") if settings.method == "auto" else settings.method
    samples = settings.calibration_samples or saved.get("asp_calibration_samples")
    if settings.retrains and saved.get("asp_start_step"):
        settings = replace(settings, recipe=saved["asp_recipe"], start_step=saved["asp_start_step"])
    return replace(settings, method=method, calibration_samples=samples)


def _inherited_globs(model: nn.Layer, values: Json, recorded: Metadata | None) -> Json:
    """Return the globs that a pruned model keeps, unless the run or its checkpoint has others."""
    own = model_metadata(model)
    if own is None:
        return {}
    weights = list(model.state_dict())
    inherited = {}
    for name in ("include", "exclude"):
        if values[name] is None:
            globs = set(getattr(own.settings, name)) & set(getattr((recorded or own).settings, name))
            # Under another head, a glob may have nothing left to match.
            inherited[name] = [glob for glob in sorted(globs) if first_match((glob,), weights)]
    return inherited


def _check_same_pattern(checkpoint: str, recorded: ASPConfig, settings: ASPConfig) -> None:
    for name, now in settings.pattern_settings().items():
        then = recorded.pattern_settings()[name]
        if now != then:
            raise ASPError(
                f"{checkpoint} was trained with asp_{name} {then}, not {now}. Resume with that, or load it "
                "as the model of a new run."
            )
