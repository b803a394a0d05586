"""The Trainer's methods that this package overrides, in the order of a run, a step and a save.

`extend` puts them on a Trainer. It also adds `EventsMixin` to the callback handler, and a `Checkpointer`,
and applies the fixes of `patches/` that the model needs.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import paddle
from paddle import nn
from paddle.io import BatchSampler, DataLoader
from paddle.optimizer import Optimizer
from paddlenlp.trainer import Trainer
from paddlenlp.trainer.trainer_utils import EvalLoopOutput, TrainOutput
from paddlenlp.transformers import PretrainedModel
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
from ...patches.metrics import with_all_labels
from ...patches.resuming import restoring_on_any_devices
from ...patches.sharding import count_shared_weights_once
from ...runtime.patching import Overlay, add_mixin, replaced, wrap
from ...runtime.random_state import loader_lock
from ...storage.discovery import in_order_of_deletion
from ...storage.writing import save_config, save_unsharded_model
from ...training.distillation import Loss
from .calibration_data import has_read_ahead, keep_first_batches
from .causal_mask import skip_causal_masks
from .checkpointing import Checkpointer
from .checks import asp_callbacks, checked_metadata, warn_if_turning_dense
from .events import EventsMixin
from .gradient_cache import backward_with_teacher
from .pruning_cost import with_entry
from .run_folder import RunFolder, claim_output_dir
from .run_pruning import remove_blocks
from .run_settings import save_settings
from .run_verdict import save_dense_results
from .sparse_run import SparseRun

# The mixin goes ahead of any Trainer class, so only a type checker may see `Trainer` as its base.
_Trainer: Any = Trainer if TYPE_CHECKING else object


def extend(trainer: Trainer) -> None:
    """Put the mixin outermost on `trainer`, so that it also wraps overrides that never call `super()`."""
    if hasattr(trainer, "asp_checkpointer"):
        return
    add_mixin(trainer, ASPTrainerMixin)
    add_mixin(trainer.callback_handler, EventsMixin)
    trainer.callback_handler.asp_trainer = trainer
    trainer.asp_checkpointer = Checkpointer(trainer)
    model = trainer.model
    args = trainer.args
    trainer.asp_folder = RunFolder(args)

    fix_kernel_switches(config_of(model))
    fix_arithmetic(model)
    mend_resized(config_owner(model))
    fix_trainer_scaler(trainer)
    if args.enable_auto_parallel:
        wrap(trainer, "_load_ckpt_func", semi_auto.load_nested)
        if not args.to_static:
            semi_auto.honour_attention_mask(model)
    count_shared_weights_once(model)
    sharding.skip_frozen_gradients()
    if getattr(args, "use_casual_mask", False):
        skip_causal_masks(model, traced=args.to_static)


class ASPTrainerMixin(_Trainer):
    """The overrides. Their fixes apply to dense runs too, and sparsity while there is an `ASPCallback`."""

    asp_checkpointer: Checkpointer
    asp_folder: RunFolder
    asp_resumed_from: str | None = None
    asp_run: SparseRun | None = None
    _asp_callback: object = None
    """The callback whose settings `asp_run` has."""
    _asp_shuffles_as_ranks = False
    _asp_final_save: Callable[..., object] | None = None
    """Inside a `save_model` that is not for a checkpoint, what `_save` calls."""

    def asp_active_run(self, reread_settings: bool = False) -> SparseRun | None:
        """Return `asp_run` with the settings of this Trainer's `ASPCallback`, or None without one."""
        callbacks = asp_callbacks(self)
        if len(callbacks) > 1:
            raise ASPError("This Trainer has two ASPCallbacks. Note that ASPTrainer adds one if asp is true.")
        if not callbacks:
            return None
        (callback,) = callbacks
        self.asp_run = self.asp_run or SparseRun(self)
        if reread_settings or callback is not self._asp_callback:
            self.asp_run.configure(callback.asp_settings)
            self._asp_callback = callback
        return self.asp_run

    # A run and its resume.

    @wraps(Trainer.train, assigned=["__doc__"])
    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        with claim_output_dir(self.args) as self.asp_folder:
            # The checkpoint goes on in the way it came, because a subclass may take only keywords.
            if args:
                checkpoint = self.asp_folder.start(self, args[0])
                args = (checkpoint, *args[1:])
            else:
                checkpoint = self.asp_folder.start(self, kwargs.get("resume_from_checkpoint"))
                if "resume_from_checkpoint" in kwargs or checkpoint:
                    kwargs["resume_from_checkpoint"] = checkpoint
            self.asp_resumed_from = checkpoint
            self._asp_shuffles_as_ranks = False

            if hasattr(self, "asp_follow_model"):
                self.asp_follow_model(checkpoint)
            warn_if_turning_dense(self, checkpoint)
            self.asp_active_run(reread_settings=True)
            try:
                with resuming.loading_all_shards(self.args, checkpoint), resuming.loading_slices_lazily():
                    return super().train(*args, **kwargs)
            finally:
                if self.asp_run:
                    self.asp_run.detach()

    def create_optimizer(self, *args: object, **kwargs: object) -> Optimizer:
        if "split_param" not in (self.args.sharding_parallel_config or ""):
            return super().create_optimizer(*args, **kwargs)
        # Paddle's split_param takes no frozen parameter, as LoRA has.
        trainable = [weight for weight in self.model.parameters() if not weight.stop_gradient]
        with replaced(self, "model", Overlay(self.model, parameters=lambda: trainable)):
            return super().create_optimizer(*args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str | bool | None = None) -> None:
        if resume_from_checkpoint is True:
            raise ASPError("A subclass of Trainer cannot resume from True: pass that to trainer.train().")
        super()._load_from_checkpoint(resume_from_checkpoint)

    def _inner_training_loop(self, *args: object, **kwargs: object) -> TrainOutput:
        loop = resuming.loop_arguments(args, kwargs)
        checkpoint = loop["resume_from_checkpoint"]
        self.asp_resumed_from = checkpoint
        if self.args.enable_auto_parallel and loop["len_dataloader"]:
            # One batch of this loader is a complete step, whatever the accumulation.
            loop["num_update_steps_per_epoch"] = loop["len_dataloader"]
        run = self.asp_active_run()
        if run:
            run.plan(loop)
        self.asp_folder.check_length(checkpoint, loop["max_steps"])
        if resuming.saved_state(self.args, checkpoint)["global_step"] >= loop["max_steps"]:
            logger.warning(f"{checkpoint} is of a finished run, so no step is trained.")
            loop["num_train_epochs"] = 0
        return super()._inner_training_loop(*loop.values())

    def _load_rng_state(self, checkpoint: str | None) -> None:
        with restoring_on_any_devices(self.args, checkpoint):
            super()._load_rng_state(checkpoint)

    def _set_state_dict_in_model(self, state_dict: dict[str, paddle.Tensor]) -> None:
        with sharding.loading_into_slices(self.optimizer):
            super()._set_state_dict_in_model(state_dict)

    def _get_train_sampler(self) -> BatchSampler | None:
        is_stock = super()._get_train_sampler.__func__ is Trainer._get_train_sampler
        if is_stock and resuming.was_shuffled_by_ranks(self.args, self.asp_resumed_from):
            self._asp_shuffles_as_ranks = True
            return resuming.sampler_of_ranks(self.args, self.train_dataset)
        return super()._get_train_sampler()

    def _wrap_for_dist_loader(self, train_dataloader: DataLoader) -> DataLoader:
        return semi_auto.at_resumed_epoch(super()._wrap_for_dist_loader(train_dataloader), self.state)

    def get_train_dataloader(self, *args: object, **kwargs: object) -> DataLoader:
        earlier = self.callback_handler.train_dataloader
        if has_read_ahead(earlier):
            return earlier
        with without_pinned_memory(self.args):
            loader = super().get_train_dataloader(*args, **kwargs)
        run = self.asp_active_run()
        if run:
            # The loader's thread has to take the lock from its first batch on.
            loader_lock(loader)
            keep_first_batches(self, loader, run.sparse)
        return loader

    # A step. The callback's on_step_begin prunes when it is time, and the optimizer hook applies the masks.

    def compute_loss(self, model: nn.Layer, inputs: object, *args: object, **kwargs: object) -> Loss:
        student_loss = partial(super().compute_loss, model, inputs, *args, **kwargs)
        run = self.asp_active_run() if self.model.training else None
        if run is None:
            return student_loss()
        labels = None
        if isinstance(inputs, Mapping):
            labels = inputs.get("labels")
            if labels is None and run.needs_no_labels:
                # A criterion, or an output with no `loss` in it, would fail without labels.
                student_loss = partial(_outputs_alone, model, inputs, *args, **kwargs)
        return run.compute_loss(student_loss, labels)

    def training_pipeline_step(self, model: nn.Layer, inputs: object) -> paddle.Tensor:
        run = self.asp_active_run()
        with run.in_pipeline(model) if run else nullcontext():
            return super().training_pipeline_step(model, inputs)

    def accum_forward_backward(self, model: nn.Layer) -> paddle.Tensor:
        # Only `EmbeddingTrainer` has this method.
        run = self.asp_active_run()
        if run and run.teacher and run.metadata():
            return backward_with_teacher(self, run.teacher, super().accum_forward_backward, model)
        return super().accum_forward_backward(model)

    def log(self, logs: dict[str, float], *args: object, **kwargs: object) -> None:
        run = self.asp_active_run()
        # A callback would add the metrics too late, because the reporters come ahead of it. Only the
        # Trainer's own lines get them, since they are collective.
        if run and ("train_runtime" in logs or ("loss" in logs and self.control.should_log)):
            logs.update(run.metrics())
        if "loss" in logs:
            logs.update(self.callback_handler.progress())
        # PaddleNLP empties the history at each line.
        history = self.state.log_history
        super().log(logs, *args, **kwargs)
        if run:
            self.state.log_history = with_entry(history, logs | {"step": self.state.global_step})

    def evaluate(self, *args: object, **kwargs: object) -> dict[str, float]:
        with self._sparse_weights():
            return super().evaluate(*args, **kwargs)

    def evaluation_loop(self, *args: object, **kwargs: object) -> EvalLoopOutput:
        compute_metrics = self.compute_metrics
        if compute_metrics and len(self.label_names) > 1:
            compute_metrics = partial(with_all_labels, compute_metrics)
        with self._sparse_weights(), replaced(self, "compute_metrics", compute_metrics):
            return super().evaluation_loop(*args, **kwargs)

    def _sparse_weights(self) -> AbstractContextManager[None]:
        # With overlap, an update reaches a rank only during its next forward pass.
        layout_of(self.optimizer).finish_gathers()
        run = self.asp_active_run()
        return run.sparse_weights() if run else nullcontext()

    # A save.

    def _save_checkpoint(self, *args: object, **kwargs: object) -> None:
        run = self.asp_active_run()
        if run:
            run.before_save()
        with (
            checked_metadata(self.model, run, is_final=False) as metadata,
            self.asp_checkpointer.merging_on_host(),
            self.asp_checkpointer.atomic_checkpoint() as staging,
        ):
            folder = staging.folder
            if run:
                run.save_teacher(staging)
            with semi_auto.one_writer(self, staging.writes_shared_files):
                super()._save_checkpoint(*args, **kwargs)
            if self.args.enable_auto_parallel:
                save_config(self.model, folder)
            if staging.writes_shared_files:
                _save_missing_metadata(self.model, folder, metadata)
                save_extras(self.model, self.tokenizer, folder)
                self.asp_folder.save_record(folder, self.state.global_step)
                save_dense_results(self.model, folder)
                if run:
                    save_settings(run.sparse.settings, folder)
            if self._asp_shuffles_as_ranks:
                resuming.mark_shuffled_by_ranks(folder)
        remove_blocks(self.args)

    def save_model(self, output_dir: str | None = None, *args: object, **kwargs: object) -> object:
        layout_of(self.optimizer).finish_gathers()
        run = self.asp_active_run()
        if run:
            run.before_save()
        if self.asp_checkpointer.in_checkpoint:
            # A checkpoint keeps a recipe's latent weights, so that a resume is exact.
            with semi_auto.without_fleet_sharding(self.args):
                return super().save_model(output_dir, *args, **kwargs)
        with (
            self._sparse_weights(),
            checked_metadata(self.model, run, is_final=True) as metadata,
            replaced(self, "_asp_final_save", partial(self._save_atomically, metadata)),
            self.asp_checkpointer.merging_on_host(),
            semi_auto.without_fleet_sharding(self.args),
        ):
            return super().save_model(output_dir, *args, **kwargs)

    def _save(self, output_dir: str | None = None, *args: object, **kwargs: object) -> object:
        # Staging starts only here, so that a subclass's `save_model` sees the real folder.
        write = self._asp_final_save or self._write_model
        return write(Path(output_dir or self.args.output_dir), *args, **kwargs)

    def _save_atomically(
        self, metadata: Metadata | None, folder: Path, *args: object, **kwargs: object
    ) -> object:
        with self.asp_checkpointer.atomic_model(folder) as staged:
            result = self._write_model(staged, *args, **kwargs)
            if self.args.process_index == 0:
                _save_missing_metadata(self.model, staged, metadata)
                save_extras(self.model, self.tokenizer, staged, folder)
                if folder.resolve() == self.asp_folder.path.resolve():
                    self.asp_folder.save_record(staged, self.state.global_step)
        return result

    def _write_model(self, folder: Path, *args: object, **kwargs: object) -> object:
        is_first = self.args.process_index == 0
        with semi_auto.one_writer(self, is_first):
            result = super()._save(str(folder), *args, **kwargs)
        if self.args.enable_auto_parallel and not self.args.to_static:
            save_unsharded_model(self.model, folder)
            if is_first:
                save_unused(self.model, folder)
        return result

    def _sorted_checkpoints(self, output_dir: str, *_: object, **__: object) -> list[str]:
        return in_order_of_deletion(output_dir, self.state.global_step, self.state.best_model_checkpoint)

    def _rotate_checkpoints(self, *args: object, **kwargs: object) -> None:
        # The checkpointer calls it again when the new checkpoint is complete.
        if not self.asp_checkpointer.in_checkpoint:
            super()._rotate_checkpoints(*args, **kwargs)


def _outputs_alone(model: nn.Layer, inputs: Mapping[str, object], return_outputs: object = False) -> Loss:
    """Stand in for `compute_loss`, with None for the loss."""
    outputs = model(**inputs)
    return (None, outputs) if return_outputs else None


def _save_missing_metadata(model: nn.Layer, folder: Path, metadata: Metadata | None) -> None:
    """Write `asp.json` if the Trainer has saved no config, as for a plain layer around a PaddleNLP model."""
    if metadata and not (isinstance(model, PretrainedModel) or (folder / "config.json").is_file()):
        save_metadata_file(model, folder, metadata)
