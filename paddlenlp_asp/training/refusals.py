"""Settings that a run cannot honour, refused before it starts."""

from paddlenlp.trainer import Trainer

from ..errors import ASPError
from ..pruning.calibrated.calibrate import cannot_calibrate, refuse_to_calibrate
from ..pruning.lora import has_adapters, refuse_rewriting
from ..pruning.prune import without_pattern
from ..pruning.selection import Selection
from ..pruning.settings import Settings


def refuse_unsupported(trainer: Trainer, selection: Selection, settings: Settings) -> None:
    args = trainer.args
    if args.enable_auto_parallel and args.to_static:
        raise ASPError("Sparse training does not support to_static with enable_auto_parallel.")
    modes = {
        "to_static": args.to_static,
        "semi-auto parallel": args.enable_auto_parallel,
        "pipeline parallel": args.pipeline_parallel_degree > 1,
    }
    mode = next((name for name, applies in modes.items() if applies), None)
    if settings.distill and mode:
        raise ASPError(f"Distillation does not support {mode}: turn asp_distill and asp_teacher off.")
    if settings.recipe == "sr_ste" and args.to_static:
        raise ASPError("sr_ste does not support to_static: use asp_recipe fixed.")
    refuse_rewriting(trainer.model)
    adapters = has_adapters(trainer.model)
    if adapters and settings.recipe == "sr_ste":
        raise ASPError("sr_ste learns the masks from the weights, which LoRA freezes: use asp_recipe fixed.")
    # A model that has been pruned first needs no calibration.
    if settings.calibrated and without_pattern(selection, settings.pattern):
        if mode:
            raise cannot_calibrate(settings, f"under {mode}")
        if adapters:
            raise cannot_calibrate(
                settings, "under LoRA, whose checkpoints would not hold the changed weights"
            )
        refuse_to_calibrate(selection, settings)


def refuse_other_settings(checkpoint: str | None, saved: Settings, settings: Settings) -> None:
    for flag, then in saved.as_record().items():
        if (now := settings.as_record()[flag]) != then:
            raise ASPError(
                f"{checkpoint} was trained with asp_{flag} {then}, not {now}. Resume with that, or load it "
                "as the model of a new run."
            )
