"""What `ASPTrainer` and `ASPCallback` bring to a Trainer whether or not it trains sparse."""

from collections.abc import Callable
from typing import Any

from paddlenlp.trainer import Trainer
from paddlenlp.utils.log import logger

from ..parallel.sharded import mend_sharded
from ..pruning.lora import has_adapters
from ..pruning.record import config_of, recorded_in_folder, recorded_in_model, write_record
from ..upstream import stage1, stage3
from ..upstream.exact_resume import take_no_step_past_the_end
from ..upstream.fewer_ranks import hand_on_the_shuffle
from ..upstream.kernels import mend_kernel_switches
from ..upstream.loss_scaling import mend_trainers_scaler
from ..upstream.optimizers import is_decorated
from ..upstream.patching import run_before, wrap
from ..upstream.pipeline import count_shared_weights_once
from ..upstream.random_state import resume_on_any_devices
from ..upstream.semi_auto import mend_auto_trainer
from .auto_saving import save_ordinary_models
from .causal_mask import skip_causal_masks
from .overlap import guard_overlap
from .resuming import guard_resume
from .saving import Saver


def add_extras(trainer: Trainer) -> None:
    if getattr(trainer, "asp_extras", False):
        return
    trainer.asp_extras = True
    _warn_when_turning_dense(trainer)
    guard_resume(trainer)
    hand_on_the_shuffle(trainer)
    resume_on_any_devices(trainer)
    mend_kernel_switches(config_of(trainer.model))
    if trainer.args.enable_auto_parallel:
        mend_auto_trainer(trainer)
        save_ordinary_models(trainer)
    Saver(trainer)
    mend_trainers_scaler(trainer)
    take_no_step_past_the_end(trainer)
    guard_overlap(trainer)
    count_shared_weights_once(trainer.model)
    if trainer.sharding:
        stage3.load_into_slices(trainer)
        run_before(trainer.callback_handler, "on_train_begin", lambda: _mend_sharding(trainer.optimizer))
    if getattr(trainer.args, "use_casual_mask", False):
        skip_causal_masks(trainer.model, traced=trainer.args.to_static)


def keeps_pattern(trainer: Trainer) -> bool:
    """Whether the Trainer has the callback, or was given a decorated optimizer."""
    callbacks = trainer.callback_handler.callbacks
    return any(getattr(one, "keeps_pattern", False) for one in callbacks) or is_decorated(trainer.optimizer)


def _mend_sharding(optimizer: Any) -> None:
    stage1.update_weight_by_weight(optimizer)
    mend_sharded(optimizer)


def _warn_when_turning_dense(trainer: Trainer) -> None:
    def train(original: Callable[..., Any], checkpoint: str | None, *args: Any, **kwargs: Any) -> Any:
        # Under LoRA the weights are frozen, and their adapters masked.
        if not (keeps_pattern(trainer) or has_adapters(trainer.model)):
            record = recorded_in_folder(checkpoint) if checkpoint else recorded_in_model(trainer.model)
            if record:
                logger.warning(
                    f"The weights are {record.pattern} sparse, but asp is off: the model will turn dense. "
                    "Set asp to true to keep the pattern."
                )
            write_record(trainer.model, None)
        return original(checkpoint, *args, **kwargs)

    wrap(trainer, "train", train)
