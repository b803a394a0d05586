"""The flags that all the scripts share. A flag is honoured or rejected, and never ignored."""

import sys
from dataclasses import dataclass
from typing import Any

from paddlenlp.trainer import EarlyStoppingCallback, IntervalStrategy, TrainerCallback, TrainingArguments

from ..config import flag
from ..errors import ASPError, parse_count
from ..integrations.paddlenlp.arguments import ASPTrainingArguments

# PaddleNLP's Trainer has these, and leaves it to a script to read them.
_UNREAD = (
    "do_export",
    "lazy_data_processing",
    "expert_max_capacity",
    "expert_min_capacity",
    "save_sharding_stage1_model_include_freeze_params",
)
DEFAULT_ONLY = "Accepted so that PaddleNLP's configs run. Any other value than the default is an error."


def reject_changes(settings: Any, *names: str) -> None:
    """Raise if one of `names`, or a flag whose help is `DEFAULT_ONLY`, lacks its default."""
    for name, field in settings.__dataclass_fields__.items():
        is_fixed = name in names or field.metadata.get("help") == DEFAULT_ONLY
        if is_fixed and getattr(settings, name) != field.default:
            raise ASPError(f"This script does not support {name}={getattr(settings, name)!r}. Leave it out.")


@dataclass
class ScriptArguments(ASPTrainingArguments):
    """`ASPTrainingArguments`, with the flags and the defaults that every script has."""

    allow_changed_inputs: bool = flag(
        False, "Resume even if the base model or the data is not the run's own."
    )
    early_stopping_patience: int | None = flag(
        None, "Stop after this many evaluations without a better score."
    )
    load_best_model_at_end: bool | None = flag(None, "Default: if metric_for_best_model is given.")
    verbose: bool = flag(False, "Also show PaddleNLP's own notes, such as each file that it saves.")
    disable_tqdm: bool = flag(not sys.stderr.isatty(), "Hide the progress bars, as when writing to a file.")

    def __post_init__(self) -> None:
        reject_changes(self, *_UNREAD)
        if self.no_cuda:
            self.device = "cpu"
        if self.early_stopping_patience is not None:
            parse_count("early_stopping_patience", self.early_stopping_patience)
        self._evaluate_if_needed()
        super().__post_init__()

    def callbacks(self) -> list[TrainerCallback]:
        """Return the callbacks that these flags ask for."""
        patience = self.early_stopping_patience
        return [EarlyStoppingCallback(patience)] if patience else []

    def _evaluate_if_needed(self: Any) -> None:
        """Turn on evaluations, and a save at each, for the flags that PaddleNLP would otherwise ignore."""
        if self.load_best_model_at_end is None or self.early_stopping_patience:
            self.load_best_model_at_end = bool(self.metric_for_best_model or self.early_stopping_patience)
        is_needed = self.load_best_model_at_end or self.metric_for_best_model or self.eval_steps
        if IntervalStrategy(self.evaluation_strategy) is IntervalStrategy.NO and is_needed:
            self.evaluation_strategy = "steps" if self.eval_steps else "epoch"
        default_saves = (TrainingArguments.save_strategy, TrainingArguments.save_steps)
        if self.load_best_model_at_end and (self.save_strategy, self.save_steps) == default_saves:
            self.save_strategy = self.evaluation_strategy
            self.save_steps = self.eval_steps or self.logging_steps
