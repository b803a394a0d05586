"""The Trainer's flags."""

import math
import warnings
from dataclasses import dataclass, fields, make_dataclass
from numbers import Real
from typing import Any, Optional

import paddle
from paddlenlp.trainer import TrainingArguments

from ...config import ASPConfig, flag
from ...cpu_backend import enable_cpu_parallel
from ...errors import ASPError
from ...masks import Pattern
from ...parallel.options import ShardingOptions, check_degrees, option_words, parse_stages
from ...parallel.overlap import check_overlap
from ...runtime.call_stack import trainer_in_train
from .checkpointing import DEFAULT_MERGE_CHUNK_MB
from .checks import keeps_pattern
from .run_settings import flags_of

# PdArgumentParser understands Optional[X], but not X | None.
_FLAG_TYPES: dict[Any, Any] = {Pattern: str, tuple[str, ...]: Optional[list[str]]}
_FLAG_TYPES |= {str | None: Optional[str], int | None: Optional[int]}
_FLAGS = [("asp", bool, flag(None, "Train with N:M sparse weights. Default: if the model has them."))]
for _field in fields(ASPConfig):
    _type = _FLAG_TYPES.get(_field.type, _field.type)
    _FLAGS.append((f"asp_{_field.name}", _type, flag(_field.default, _field.metadata["help"])))
_SparsityFlags: Any = make_dataclass("SparsityFlags", _FLAGS, bases=(TrainingArguments,))
_SparsityFlags.__module__ = __name__


@dataclass
class ASPTrainingArguments(_SparsityFlags):
    """PaddleNLP's `TrainingArguments`, with `asp` and an `asp_*` flag for each sparsity setting."""

    use_casual_mask: bool = flag(False, "Skip building the attention mask where a causal one is right.")
    use_causal_mask: bool = flag(False, "Another spelling of use_casual_mask.")
    tp_merge_chunk_mb: float = flag(
        DEFAULT_MERGE_CHUNK_MB, "Most device memory that a tensor-parallel or split_param merge may stage."
    )

    def __post_init__(self) -> None:
        if not (isinstance(self.tp_merge_chunk_mb, Real) and 0 < float(self.tp_merge_chunk_mb) < math.inf):
            raise ASPError(f"tp_merge_chunk_mb must be a number above 0, not {self.tp_merge_chunk_mb!r}.")
        ASPConfig.parse(**flags_of(self))
        self.use_casual_mask = self.use_causal_mask = bool(self.use_casual_mask or self.use_causal_mask)
        self._parse_parallel_options()
        check_degrees(vars(self), paddle.distributed.get_world_size())
        if self.device == "cpu":
            paddle.set_device("cpu")
        if paddle.distributed.get_world_size() > 1 or self.enable_auto_parallel or self.fp16 or self.bf16:
            enable_cpu_parallel()
        super().__post_init__()

    def _parse_parallel_options(self) -> None:
        """Normalise the option lists, which PaddleNLP splits in one place and searches as text in another."""
        for name in ("tensor_parallel_config", "pipeline_parallel_config", "unified_checkpoint_config"):
            setattr(self, name, " ".join(option_words(name, getattr(self, name))))
        flags: dict[str, Any] = self.__dict__
        words = option_words("sharding_parallel_config", flags["sharding_parallel_config"])
        # Semi-auto parallel has options of its own, and checks them itself.
        self.sharding_options = ShardingOptions.parse([] if self.enable_auto_parallel else words)
        stages = parse_stages(flags["sharding"])
        flags.update(sharding_parallel_config=" ".join(words), sharding=" ".join(stages))
        master_grad = self.amp_master_grad and (self.fp16 or self.bf16)
        self.sharding_options.check(stages, master_grad)
        check_overlap(self.sharding_options, self.logging_steps)

    @property
    def asp_max_steps(self) -> int:
        """`max_steps`, with the steps that `asp_recipe` adds to it."""
        return ASPConfig.parse(**flags_of(self)).steps_in_all(self.max_steps)

    @property
    def train_batch_size(self) -> int:
        # Every train() reads this first, which is the only chance to stop a stock Trainer that would
        # ignore the flag and train dense.
        trainer = trainer_in_train() if self.asp or self.use_casual_mask else None
        if trainer and trainer.args is self:
            if self.asp and not keeps_pattern(trainer):
                raise ASPError("asp is true, but this Trainer ignores it: use ASPTrainer or add ASPCallback.")
            if self.use_casual_mask and not hasattr(trainer, "asp_checkpointer"):
                warnings.warn("This Trainer ignores use_casual_mask: use ASPTrainer.", stacklevel=1)
        return super().train_batch_size
