"""The Trainer's flags.

`ASPTrainingArguments` declares each flag, and checks them all as soon as it is built. `ASPTrainer` adds the
callback if `asp` is true, and `run_settings.py` turns the `asp_*` flags into the run's `ASPConfig`.

Stored `training_args.bin` files name this module, so it must not move.
"""

import warnings
from dataclasses import dataclass
from typing import Optional

import paddle
from paddlenlp.trainer import CompressionArguments, Trainer, TrainingArguments

from ...config import CALIBRATION_TOKENS, ASPConfig, flag
from ...cpu_backend import enable_cpu_parallel
from ...errors import ASPError, parse_number
from ...parallel.options import ShardingOptions, check_degrees, option_words, parse_stages
from ...parallel.overlap import check_overlap
from ...runtime.call_stack import calling_objects
from .checkpointing import DEFAULT_MERGE_CHUNK_MB
from .checks import keeps_pattern
from .run_settings import flags_of


@dataclass
class ASPTrainingArguments(TrainingArguments):
    """PaddleNLP's `TrainingArguments`, with the flags of sparse training.

    It also checks the parallel flags against each other and against the number of processes.

    Args:
        asp: Train with N:M sparse weights. If it is None, a sparse model stays sparse and a dense one dense.
        asp_pattern: N weights kept of every M.
        asp_mask_algo: `mask_1d`, or for transposable masks `mask_2d_greedy` or `mask_2d_best`.
        asp_method: How the mask is chosen: `auto`, `magnitude`, `wanda`, `sparsegpt` or `reconstruct`.
        asp_recipe: How the model trains: `fixed`, `retrain` or `sr_ste`.
        asp_start_step: Dense steps before pruning. Below 1, a fraction of the run.
        asp_include: Globs of weights to prune besides the default ones.
        asp_exclude: Globs of weights to leave dense.
        asp_calibration_samples: Training samples to calibrate on. If it is None, a number of tokens.
        asp_decay: For `sr_ste`, the weight decay of the pruned weights.
        asp_retrain_length: For `retrain`, the sparse steps for each dense one.
        asp_distill: After pruning, learn from the model as it was just before.
        asp_teacher: Learn from this dense model: a folder or a hub name.
        asp_distill_on: What the teacher teaches on: the `data`, a language model's `own_text`, or `both`.
        asp_distill_weight: The teacher's share of the loss. At 1, no labels are needed.
        use_casual_mask: Skip building the attention mask where a causal one is right.
        use_causal_mask: Another spelling of `use_casual_mask`.
        tp_merge_chunk_mb: The most device memory that a tensor-parallel or `split_param` merge may stage.
    """

    # Each `asp_*` flag is the field of `ASPConfig` without the prefix, which checks its value.
    # PdArgumentParser understands Optional[X], but not X | None.
    asp: bool = flag(None, "Train with N:M sparse weights. Default: if the model has them.")
    asp_pattern: str = flag("2:4", "N weights kept of every M.")
    asp_mask_algo: str = flag("mask_1d", "mask_1d, or for transposable masks mask_2d_greedy or mask_2d_best.")
    asp_method: str = flag(
        "auto",
        "One of magnitude, wanda, sparsegpt, reconstruct. auto is reconstruct for trained weights, and "
        "magnitude for new ones.",
    )
    asp_recipe: str = flag("fixed", "One of fixed, retrain, sr_ste.")
    asp_start_step: float = flag(0, "Dense steps before pruning. Below 1, a fraction of the run.")
    asp_include: Optional[list[str]] = flag(None, "Globs of weights to prune besides the default ones.")
    asp_exclude: Optional[list[str]] = flag(None, "Globs of weights to leave dense.")
    asp_calibration_samples: Optional[int] = flag(
        None, f"Training samples to calibrate on. Default: about {CALIBRATION_TOKENS:,} tokens."
    )
    asp_decay: float = flag(2.0, "For sr_ste, the weight decay of the pruned weights.")
    asp_retrain_length: float = flag(2.0, "For retrain, the sparse steps for each dense one.")
    asp_distill: bool = flag(False, "After pruning, learn from the model as it was just before.")
    asp_teacher: Optional[str] = flag(None, "Learn from this dense model: a folder or a hub name.")
    asp_distill_on: str = flag(
        "data", "What the teacher teaches on: data, a language model's own_text, or both."
    )
    asp_distill_weight: float = flag(0.5, "The teacher's share of the loss. At 1, no labels are needed.")

    use_casual_mask: bool = flag(False, "Skip building the attention mask where a causal one is right.")
    use_causal_mask: bool = flag(False, "Another spelling of use_casual_mask.")
    tp_merge_chunk_mb: float = flag(
        DEFAULT_MERGE_CHUNK_MB, "Most device memory that a tensor-parallel or split_param merge may stage."
    )

    def __post_init__(self) -> None:
        parse_number("tp_merge_chunk_mb", self.tp_merge_chunk_mb)
        ASPConfig.parse(**flags_of(self))
        self.use_casual_mask = self.use_causal_mask = bool(self.use_casual_mask or self.use_causal_mask)
        self._parse_parallel_options()
        processes = paddle.distributed.get_world_size()
        check_degrees(vars(self), processes)
        if self.device == "cpu":
            paddle.set_device("cpu")
        if processes > 1 or self.enable_auto_parallel or self.fp16 or self.bf16:
            enable_cpu_parallel()
        super().__post_init__()

    def _parse_parallel_options(self) -> None:
        """Normalise the option lists, which PaddleNLP splits in one place and searches as text in another."""
        flags = self.__dict__
        for kind in ("tensor_parallel", "pipeline_parallel", "sharding_parallel", "unified_checkpoint"):
            name = f"{kind}_config"
            flags[name] = " ".join(option_words(name, flags[name]))
        stages = parse_stages(flags["sharding"])
        self.sharding = " ".join(stages)
        # Semi-auto parallel has options of its own, and checks them itself.
        options = "" if self.enable_auto_parallel else self.sharding_parallel_config
        self.sharding_options = ShardingOptions.parse(options)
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
        trainer: Trainer | None = next(calling_objects(Trainer.train), None)
        if trainer and trainer.args is self:
            if self.asp and not keeps_pattern(trainer):
                raise ASPError("asp is true, but this Trainer ignores it: use ASPTrainer or add ASPCallback.")
            if self.use_casual_mask and not hasattr(trainer, "asp_checkpointer"):
                warnings.warn("This Trainer ignores use_casual_mask: use ASPTrainer.", stacklevel=1)
        return super().train_batch_size


@dataclass
class ASPCompressionArguments(CompressionArguments, ASPTrainingArguments):
    """PaddleNLP's `CompressionArguments`, with the flags of `ASPTrainingArguments`.

    PaddleNLP's scripts for UIE and for text classification use it.

    Args:
        asp: Train with N:M sparse weights. The other flags are those of the two classes.
    """
