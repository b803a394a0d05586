"""Where a run's settings come from: the flags, the callback's keywords, the model and the checkpoint."""

from pathlib import Path

from paddle import nn
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer.trainer import TRAINING_ARGS_NAME

from ...config import DEFAULTS, ASPConfig
from ...errors import ASPError, warn_once
from ...files import Json, read_record, write_record
from ...metadata import Metadata, folder_metadata, model_metadata
from ...pruning.names import first_match
from ...runtime.ranks import all_gather_objects, fail_together
from ...storage.pickles import plain_attributes

_FILE = "asp_settings.json"
_OF_RECIPE = ("recipe", "start_step", "decay", "retrain_length")
_OF_TEACHER = ("distill", "distill_weight")
_RECORDED = ("method", "calibration_samples", "teacher", "distill_on", *_OF_RECIPE, *_OF_TEACHER)


def flags_of(args: TrainingArguments) -> Json:
    """Return the `asp_*` flags without their prefix. Stock arguments give the defaults."""
    return {name: getattr(args, f"asp_{name}", default) for name, default in DEFAULTS.items()}


def run_settings(trainer: Trainer, keywords: Json) -> ASPConfig:
    """Return the settings of a Trainer whose callback has these `keywords`. It is collective."""
    values = flags_of(trainer.args) | keywords
    checkpoint = trainer.asp_resumed_from
    # With this flag a checkpoint gives only its weights, to a new run.
    if checkpoint and not trainer.args.ignore_load_lr_and_optim:
        values |= _resumed_settings(values, recorded_settings(checkpoint, keywords))
    recorded = folder_metadata(checkpoint) if checkpoint else None
    settings = ASPConfig.parse(**values | _inherited_globs(trainer.model, values, recorded))
    if recorded:
        _check_same_pattern(checkpoint, recorded.settings, settings)
    return settings


def save_settings(settings: ASPConfig, checkpoint: Path) -> None:
    """Write the settings that a resumed run keeps. The pattern and the globs are in the model's config."""
    write_record(checkpoint / _FILE, {name: getattr(settings, name) for name in _RECORDED})


def _resumed_settings(values: Json, record: Json) -> Json:
    """Return the recorded settings that take the place of this run's `values`.

    The recipe always stays. A method, a number of samples or a teacher stays unless the run names another.
    A teacher with text of its own does not. The scripts choose that one again, where the new layout allows.
    """
    if record.get("distill_on", "data") != "data":
        record = record | {"teacher": None, "distill": False}
    names = [name for name in ("method", "calibration_samples", "teacher") if values[name] == DEFAULTS[name]]
    if not (values["distill"] or values["teacher"]) and (record.get("distill") or record.get("teacher")):
        names += _OF_TEACHER
    if record.get("recipe", values["recipe"]) != values["recipe"]:
        warn_once(
            f"The run keeps its checkpoint's recipe, {record['recipe']}. To train by {values['recipe']}, "
            "load the checkpoint as the model of a new run."
        )
        names += _OF_RECIPE
    return {name: record[name] for name in names if name in record}


def recorded_settings(checkpoint: str, keywords: Json) -> Json:
    """Return the settings that a checkpoint records, which are none for a dense run. It is collective."""
    with fail_together():
        is_pruned = folder_metadata(checkpoint) is not None
        record = read_record(Path(checkpoint, _FILE)) or _pickled_flags(checkpoint, is_pruned, keywords)
    if is_pruned:
        # The method has done its work, perhaps under a parallel layout in which this run could not use it.
        record.pop("method", None)
    # On machines with disks of their own, only some ranks see the files.
    return max(all_gather_objects(record), key=len)


def _pickled_flags(checkpoint: str, is_pruned: bool, keywords: Json) -> Json:
    """Read the flags in `training_args.bin`, which is the only record of an older checkpoint."""
    path = Path(checkpoint, TRAINING_ARGS_NAME)
    if not path.is_file():
        return {}
    # A callback's keywords hid the flags of the same names then, as they do now.
    names = [f"asp_{name}" for name in _RECORDED if name not in keywords]
    flags = plain_attributes(path, ("asp", *names))
    if not (flags.pop("asp", False) or is_pruned):
        return {}
    return {name.removeprefix("asp_"): value for name, value in flags.items()}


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
