"""What `train(resume_from_checkpoint=...)` settles before anything is loaded."""

import os
from pathlib import Path
from typing import Any

from paddlenlp.trainer import TrainingArguments
from paddlenlp.trainer.trainer_utils import ShardingOption

from ...errors import ASPError
from ...files import read_optional_json
from ...runtime.ranks import all_gather_objects, fail_together
from ...storage.discovery import check_resumable, last_complete_checkpoint


def last_checkpoint(args: TrainingArguments) -> str | None:
    return last_complete_checkpoint(args.output_dir, with_optimizer=not args.ignore_load_lr_and_optim)


def checkpoint_to_load(args: TrainingArguments, given: Any) -> str | None:
    """Return the folder that `resume_from_checkpoint` stands for, after checking it. It is collective."""
    folder = _folder(args, given)
    if folder is not None:
        check_resumable(folder, with_optimizer=not args.ignore_load_lr_and_optim)
        _check_format(args, Path(folder))
    return folder


def _folder(args: TrainingArguments, given: Any) -> str | None:
    # Given True, PaddleNLP finds a folder for the weights, then fails on the optimizer.
    if given is True:
        given = last_checkpoint(args)
        if given is None:
            raise ASPError(f"There is no checkpoint to resume from in {args.output_dir}.")
    # A machine with a disk of its own may hold no part of the checkpoint, and name none.
    named = all_gather_objects(os.fspath(given) if given else None)
    folder = os.fspath(given) if given else next(filter(None, named), None)
    if folder and not any(all_gather_objects(os.path.isdir(folder))):
        raise ASPError(f"Cannot resume from {folder}: there is no such folder.")
    if folder:
        os.makedirs(folder, exist_ok=True)
    return folder


def _check_format(args: TrainingArguments, folder: Path) -> None:
    """Say why a complete checkpoint does not suit this run, where PaddleNLP would only miss a file."""
    names = {name for listing in all_gather_objects(os.listdir(folder)) for name in listing}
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


def _check_unified(args: TrainingArguments, folder: Path) -> None:
    if ShardingOption.FULL_SHARD in args.sharding:
        raise ASPError(f"Stage 3 cannot resume the unified checkpoint {folder}: load it as a new model.")
    if not args.unified_checkpoint:
        raise ASPError(f"{folder} is a unified checkpoint: resume with unified_checkpoint true.")
    index = folder / "optimizer.safetensors.index.json"
    needs_masters = (args.fp16 or args.bf16) and args.fp16_opt_level == "O2"
    if needs_masters and read_optional_json(index).get("master_weights") is False:
        lenient = {"master_weight_compatible", "remove_master_weight"} & set(args.unified_checkpoint_config)
        if not (lenient and args.world_size > 1):
            raise ASPError(
                f"{folder} has no master weights for level O2. Resume in its own precision, or on several "
                "ranks with --unified_checkpoint_config master_weight_compatible."
            )
