"""All that this package changes in a Trainer, as ordinary overrides: a run, a step, a save and a resume."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddlenlp.trainer import Trainer
from paddlenlp.utils.log import logger

from ...errors import ASPError
from ...metadata import Metadata, config_of, config_owner, save_metadata_file
from ...models.extras import save_extras, save_unused
from ...models.families import fix_arithmetic
from ...parallel.overlap import without_pinned_memory
from ...parallel.sharded import layout_of
from ...patches import resuming, semi_auto, sharding
from ...patches.heads import mend_resized
from ...patches.kernels import fix_kernel_switches
from ...patches.loss_scaling import fix_trainer_scaler
from ...patches.resuming import restoring_on_any_devices
from ...patches.sharding import count_shared_weights_once
from ...runtime.patching import Overlay, add_mixin, overrides_attribute, replaced
from ...runtime.random_state import loader_lock
from ...storage.discovery import in_order_of_deletion
from ...storage.writing import save_config, save_unsharded_model
from ...training.controller import Controller
from .calibration_data import has_read_ahead, keep_first_batches
from .causal_mask import skip_causal_masks
from .checkpointing import Checkpointer
from .checks import checked_metadata, warn_if_turning_dense
from .events import EventsMixin
from .pruning_cost import with_entry
from .run_folder import RunFolder, claim_output_dir
from .run_verdict import save_dense_results
from .sparse_run import SparseRun

_Trainer: Any = Trainer if TYPE_CHECKING else object


def _outputs_alone(model: Any, inputs: Mapping[str, Any], return_outputs: bool = False) -> Any:
    """Stand in for `compute_loss`, with None for the loss."""
    outputs = model(**inputs)
    return (None, outputs) if return_outputs else None


def extend(trainer: Trainer) -> None:
    """Put the mixin outermost on `trainer`, so that it also wraps overrides that never call `super()`."""
    if hasattr(trainer, "asp_checkpointer"):
        return
    add_mixin(trainer, ASPTrainerMixin)
    add_mixin(trainer.callback_handler, EventsMixin)
    trainer.callback_handler.asp_trainer = trainer
    trainer.asp_checkpointer = Checkpointer(trainer)
    trainer.asp_folder = RunFolder(trainer.args)
    fix_kernel_switches(config_of(trainer.model))
    fix_arithmetic(trainer.model)
    mend_resized(config_owner(trainer.model))
    fix_trainer_scaler(trainer)
    if trainer.args.enable_auto_parallel and not trainer.args.to_static:
        semi_auto.honour_attention_mask(trainer.model)
    count_shared_weights_once(trainer.model)
    if getattr(trainer.args, "use_casual_mask", False):
        skip_causal_masks(trainer.model, traced=trainer.args.to_static)


class ASPTrainerMixin(_Trainer):
    """The fixes apply to dense runs too. Sparsity applies while the Trainer has an `ASPCallback`."""

    asp_checkpointer: Checkpointer
    asp_folder: RunFolder
    asp_resumed_from: str | None = None
    asp_run: SparseRun | None = None
    _asp_callback: Any = None
    _asp_shuffles_as_ranks = False
    _asp_final_save: Callable[..., Any] | None = None

    def asp_controller(self, reread_settings: bool = False) -> Controller | None:
        """Return the controller with the settings of this Trainer's `ASPCallback`, or None without one."""
        callbacks = [found for found in self.callback_handler.callbacks if hasattr(found, "asp_settings")]
        if len(callbacks) > 1:
            raise ASPError("This Trainer has two ASPCallbacks. Note that ASPTrainer adds one if asp is true.")
        if not callbacks:
            return None
        self.asp_run = self.asp_run or SparseRun(self)
        if reread_settings or callbacks[0] is not self._asp_callback:
            self.asp_run.configure(callbacks[0].asp_settings(self.args))
            self._asp_callback = callbacks[0]
        return self.asp_run.controller

    # A run and its resume.

    @wraps(Trainer.train, assigned=["__doc__"])
    def train(self, *args: Any, **kwargs: Any) -> Any:
        with claim_output_dir(self.args) as self.asp_folder:
            return self._resume_and_train(*args, **kwargs)

    def _resume_and_train(self, *args: Any, **kwargs: Any) -> Any:
        checkpoint = self.asp_folder.start(self, args[0] if args else kwargs.get("resume_from_checkpoint"))
        # Pass it on in the way it came, because a subclass may take only keywords.
        if args:
            args = (checkpoint, *args[1:])
        elif checkpoint or "resume_from_checkpoint" in kwargs:
            kwargs["resume_from_checkpoint"] = checkpoint
        self.asp_resumed_from, self._asp_shuffles_as_ranks = checkpoint, False
        if hasattr(self, "asp_follow_model"):
            self.asp_follow_model(checkpoint)
        warn_if_turning_dense(self, checkpoint)
        self.asp_controller(reread_settings=True)
        try:
            with resuming.loading_all_shards(self.args, checkpoint), resuming.loading_slices_lazily():
                return super().train(*args, **kwargs)
        finally:
            if self.asp_run:
                self.asp_run.controller.detach()

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if "split_param" not in (self.args.sharding_parallel_config or ""):
            return super().create_optimizer(*args, **kwargs)
        # Paddle's split_param takes no frozen parameter, as LoRA has.
        trainable = [weight for weight in self.model.parameters() if not weight.stop_gradient]
        with replaced(self, "model", Overlay(self.model, parameters=lambda: trainable)):
            return super().create_optimizer(*args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: Any = None) -> None:
        if resume_from_checkpoint is True:
            raise ASPError("A subclass of Trainer cannot resume from True: pass that to trainer.train().")
        super()._load_from_checkpoint(resume_from_checkpoint)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        call = resuming.loop_arguments(args, kwargs)
        self.asp_resumed_from = call["resume_from_checkpoint"]
        if self.args.enable_auto_parallel and call["len_dataloader"]:
            # One batch of this loader is a complete step, whatever the accumulation.
            call["num_update_steps_per_epoch"] = call["len_dataloader"]
        with self.asp_run.planning(call) if self.asp_run and self.asp_controller() else nullcontext():
            self.asp_folder.check_length(self.asp_resumed_from, call["max_steps"])
            if resuming.saved_state(self.args, self.asp_resumed_from)["global_step"] >= call["max_steps"]:
                logger.warning(f"{self.asp_resumed_from} is of a finished run, so no step is trained.")
                call["num_train_epochs"] = 0
            return super()._inner_training_loop(*call.values())

    def _load_rng_state(self, checkpoint: str | None) -> None:
        with restoring_on_any_devices(self.args, checkpoint):
            super()._load_rng_state(checkpoint)

    @overrides_attribute
    def _load_ckpt_func(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        load = partial(semi_auto.load_nested, load) if self.args.enable_auto_parallel else load
        return load(*args, **kwargs)

    def _set_state_dict_in_model(self, state_dict: dict[str, Any]) -> None:
        with sharding.loading_into_slices(self.optimizer):
            super()._set_state_dict_in_model(state_dict)

    def _get_train_sampler(self) -> Any:
        is_stock = super()._get_train_sampler.__func__ is Trainer._get_train_sampler
        if is_stock and resuming.was_shuffled_by_ranks(self.args, self.asp_resumed_from):
            self._asp_shuffles_as_ranks = True
            return resuming.sampler_of_ranks(self.args, self.train_dataset)
        return super()._get_train_sampler()

    def _wrap_for_dist_loader(self, train_dataloader: Any) -> Any:
        return semi_auto.at_resumed_epoch(super()._wrap_for_dist_loader(train_dataloader), self.state)

    def get_train_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        if has_read_ahead(earlier := self.callback_handler.train_dataloader):
            return earlier
        with without_pinned_memory(self.args):
            loader = super().get_train_dataloader(*args, **kwargs)
        if controller := self.asp_controller():
            # Its thread has to take the lock from its first batch on.
            loader_lock(loader)
            keep_first_batches(self, loader, controller.sparse)
        return loader

    # A step. The callback's on_step_begin prunes when it is time, and the optimizer hook applies the masks.

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss = partial(super().compute_loss, model, inputs, *args, **kwargs)
        if self.model.training and (controller := self.asp_controller()):
            labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
            if controller.needs_no_labels and labels is None and isinstance(inputs, Mapping):
                # A criterion, or an output with no `loss` in it, would fail without labels.
                loss = partial(_outputs_alone, model, inputs, *args, **kwargs)
            return controller.compute_loss(loss, labels)
        return loss()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if not (controller := self.asp_controller()):
            return super().log(logs, *args, **kwargs)
        # A callback would be too late, because the reporters come ahead of it. Only the Trainer's own
        # lines get the metrics, which are collective.
        if "train_runtime" in logs or ("loss" in logs and self.control.should_log):
            logs.update(controller.metrics())
        # PaddleNLP empties the history at each line.
        history = self.state.log_history
        super().log(logs, *args, **kwargs)
        self.state.log_history = with_entry(history, logs | {"step": self.state.global_step})

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._sparse_weights():
            return super().evaluate(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._sparse_weights():
            return super().evaluation_loop(*args, **kwargs)

    def _sparse_weights(self) -> Any:
        # With overlap, an update reaches a rank only during its next forward pass.
        layout_of(self.optimizer).finish_gathers()
        controller = self.asp_controller()
        return controller.sparse_weights() if controller else nullcontext()

    # A save.

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if controller := self.asp_controller():
            controller.before_save()
        with (
            checked_metadata(self.model, controller, in_checkpoint=True) as metadata,
            self.asp_checkpointer.merging_on_host(),
            self.asp_checkpointer.atomic_checkpoint() as staging,
        ):
            if controller:
                controller.save_teacher(staging)
            with semi_auto.one_writer(self, staging.writes_shared_files):
                super()._save_checkpoint(*args, **kwargs)
            if staging.writes_shared_files:
                save_metadata_file(self.model, staging.folder, metadata)
                save_extras(self.model, self.tokenizer, staging.folder)
                self.asp_folder.save_record(staging.folder, self.state.global_step)
                save_dense_results(self.model, staging.folder)
            if self.args.enable_auto_parallel:
                save_config(self.model, staging.folder)
            if self._asp_shuffles_as_ranks:
                resuming.mark_shuffled_by_ranks(staging.folder)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        layout_of(self.optimizer).finish_gathers()
        if controller := self.asp_controller():
            controller.before_save()
        if self.asp_checkpointer.in_checkpoint:
            # A checkpoint keeps a recipe's latent weights, so that a resume is exact.
            with semi_auto.without_fleet_sharding(self.args):
                return super().save_model(output_dir, *args, **kwargs)
        with (
            self._sparse_weights(),
            checked_metadata(self.model, controller, in_checkpoint=False) as metadata,
            replaced(self, "_asp_final_save", partial(self._save_atomically, metadata)),
            self.asp_checkpointer.merging_on_host(),
            semi_auto.without_fleet_sharding(self.args),
        ):
            return super().save_model(output_dir, *args, **kwargs)

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        # Staging starts only here, so that a subclass's `save_model` sees the real folder.
        write = self._asp_final_save or self._write_model
        return write(os.fspath(output_dir or self.args.output_dir), *args, **kwargs)

    def _save_atomically(self, metadata: Metadata | None, folder: str, *args: Any, **kwargs: Any) -> Any:
        with self.asp_checkpointer.atomic_model(folder) as staged:
            result = self._write_model(staged, *args, **kwargs)
            if self.args.process_index == 0:
                save_metadata_file(self.model, staged, metadata)
                save_extras(self.model, self.tokenizer, Path(staged), Path(folder))
                if Path(folder).resolve() == self.asp_folder.path.resolve():
                    self.asp_folder.save_record(Path(staged), self.state.global_step)
        return result

    def _write_model(self, folder: str, *args: Any, **kwargs: Any) -> Any:
        with semi_auto.one_writer(self, self.args.process_index == 0):
            result = super()._save(folder, *args, **kwargs)
        if self.args.enable_auto_parallel and not self.args.to_static:
            save_unsharded_model(self.model, folder)
            if self.args.process_index == 0:
                save_unused(self.model, Path(folder))
        return result

    @overrides_attribute
    def _save_ckpt_func(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.asp_checkpointer.write_state(save, *args, **kwargs)

    def _sorted_checkpoints(self, output_dir: str, *_: Any, **__: Any) -> list[str]:
        return in_order_of_deletion(output_dir, self.state.global_step, self.state.best_model_checkpoint)

    def _rotate_checkpoints(self, *args: Any, **kwargs: Any) -> None:
        # The checkpointer calls it again when the new checkpoint is complete.
        if not self.asp_checkpointer.in_checkpoint:
            super()._rotate_checkpoints(*args, **kwargs)
