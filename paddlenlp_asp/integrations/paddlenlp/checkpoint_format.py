"""Whether a checkpoint suits a run's layout and precision. PaddleNLP itself would only miss a file."""

import os
from pathlib import Path

from paddlenlp.trainer import TrainingArguments
from paddlenlp.trainer.trainer_utils import ShardingOption

from ...errors import ASPError
from ...files import read_optional_json
from ...runtime.ranks import all_gather_objects, fail_together
from ...storage.discovery import check_resumable, on_any_rank


def check_checkpoint(args: TrainingArguments, folder: str) -> None:
    """Raise unless `folder` is a complete checkpoint that this run can load. It is collective."""
    if not any(all_gather_objects(os.path.isdir(folder))):
        raise ASPError(f"Cannot resume from {folder}: there is no such folder.")
    # A machine with a disk of its own may hold no part of it.
    os.makedirs(folder, exist_ok=True)
    check_resumable(folder, with_optimizer=not args.ignore_load_lr_and_optim)

    names = on_any_rank(os.listdir(folder))
    with fail_together():
        if args.enable_auto_parallel:
            if "dist_ckpt" not in names and not args.auto_parallel_resume_form_hybrid_parallel:
                raise ASPError(f"{folder} is not from a semi-auto parallel run: load it as a new model.")
        elif "dist_ckpt" in names:
            raise ASPError(f"{folder} is from a semi-auto parallel run: resume with enable_auto_parallel.")
        elif any(name.endswith(".safetensors") and not name.startswith("asp_") for name in names):
            _check_unified(args, folder)
        elif not (args.ignore_load_lr_and_optim or args.load_sharded_model):
            needed = ".".join(filter(None, ["optimizer", args.optimizer_name_suffix, "pdopt"]))
            if needed not in names:
                raise ASPError(
                    f"{folder} has no {needed}: it was saved under another parallel layout, and only a "
                    "unified checkpoint can change that."
                )


def _check_unified(args: TrainingArguments, folder: str) -> None:
    if ShardingOption.FULL_SHARD in args.sharding:
        raise ASPError(f"Stage 3 cannot resume the unified checkpoint {folder}: load it as a new model.")
    if not args.unified_checkpoint:
        raise ASPError(f"{folder} is a unified checkpoint: resume with unified_checkpoint true.")
    index = read_optional_json(Path(folder, "optimizer.safetensors.index.json"))
    needs_masters = (args.fp16 or args.bf16) and args.fp16_opt_level == "O2"
    if needs_masters and index.get("master_weights") is False:
        lenient = {"master_weight_compatible", "remove_master_weight"} & set(args.unified_checkpoint_config)
        if not (lenient and args.world_size > 1):
            raise ASPError(
                f"{folder} has no master weights for level O2. Resume in its own precision, or on several "
                "ranks with --unified_checkpoint_config master_weight_compatible."
            )
