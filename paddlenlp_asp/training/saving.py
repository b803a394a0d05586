"""How a Trainer saves: merged within a budget, and whole or not at all."""

import os
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import paddle
from paddlenlp.trainer import Trainer
from paddlenlp.trainer import trainer as trainer_module
from paddlenlp.transformers import PretrainedModel

from ..checkpoint.merge import merge_tensor
from ..checkpoint.split_merge import SplitMerge
from ..checkpoint.staging import Staging, discard, set_aside
from ..checkpoint.writing import naming_the_file, write_pdparams
from ..upstream import stage3
from ..upstream.merge_paths import merging_with
from ..upstream.patching import Overlay, replaced, run_before, wrap
from ..upstream.ranks import fail_together
from ..upstream.shard_writer import pending_optimizer_write, write_shards_through
from ..upstream.split_param import gathering_with
from ..upstream.tensors import is_snapshot
from ..upstream.trainer_access import checkpoint_folder

DEFAULT_MERGE_CHUNK_MB = 256


class Saver:
    """Wraps the saving methods of one Trainer."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._staging: Staging | None = None
        self._in_checkpoint = False
        self._thread = ThreadPoolExecutor(1)
        self._writes: list[Future[None]] = []
        self._rotate = trainer._rotate_checkpoints
        wrap(trainer, "save_model", self._merging)
        wrap(trainer, "_save", self._without_older_formats)
        wrap(trainer, "_save_checkpoint", partial(self._merging, self._save_checkpoint))
        if not (trainer.args.ordered_save_group_size or trainer.args.enable_auto_parallel):
            wrap(trainer, "_save_ckpt_func", self._save_state)
        write_shards_through(trainer, self._submit, self._settle)
        run_before(trainer.callback_handler, "on_train_end", self._settle)
        run_before(trainer.callback_handler, "on_step_end", self._raise_failed_write)

    def _merging(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        merge = partial(merge_tensor, budget=self._budget())
        with merging_with(merge, self._trainer.model), naming_the_file(self._trainer.args.output_dir):
            return save(*args, **kwargs)

    def _budget(self) -> int:
        return int(getattr(self._trainer.args, "tp_merge_chunk_mb", DEFAULT_MERGE_CHUNK_MB) * 2**20)

    def _without_older_formats(
        self, save: Callable[..., Any], output_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Loaders prefer safetensors, and a whole model to a split one, however stale."""
        flags, model = self._trainer.args, self._trainer.model
        folder = output_dir or flags.output_dir
        unified = flags.unified_checkpoint and not flags.enable_auto_parallel
        if not unified and flags.process_index == 0 and isinstance(model, PretrainedModel):
            stale = [
                *Path(folder).glob("model*.safetensors"),
                *Path(folder).glob("model.safetensors.index.json"),
            ]
            stale += Path(folder).glob("model_state.pdparams") if flags.weight_name_suffix else ()
            set_aside(folder, [path.name for path in stale])
        return save(output_dir, *args, **kwargs)

    def _save_checkpoint(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        self._settle()
        staging = Staging(trainer.args.output_dir, Path(checkpoint_folder(trainer)).name)
        staging.begin()
        keeps_pieces = "ignore_merge_optimizer" in trainer.args.unified_checkpoint_config
        split = SplitMerge(self._budget(), trainer.args.tensor_parallel_degree > 1 and not keeps_pieces)
        try:
            with (
                self._redirected(staging),
                gathering_with(split.gather, split.around_tensor_parallel_merge),
                stage3.copying_only_what_is_saved(trainer),
                replaced(self, "_in_checkpoint", True),
            ):
                save(*args, **kwargs)
            self._forget_staging_path(staging)
        except Exception:
            staging.abandon()
            raise
        self._staging = staging
        if pending := pending_optimizer_write(trainer):
            self._submit(pending, now=False)
        self._submit(staging.finish, now=False)
        if not (trainer.args.use_async_save or "async_save" in trainer.args.unified_checkpoint_config):
            self._settle()

    def _redirected(self, staging: Staging) -> ExitStack:
        args, stack = self._trainer.args, ExitStack()
        if args.output_signal_dir == args.output_dir:
            stack.enter_context(replaced(args, "output_signal_dir", str(staging.root)))
        stack.enter_context(replaced(args, "output_dir", str(staging.root)))
        # No older checkpoint goes before this one is whole.
        stack.enter_context(replaced(self._trainer, "_rotate_checkpoints", lambda **_: None))
        return stack

    def _forget_staging_path(self, staging: Staging) -> None:
        args, state = self._trainer.args, self._trainer.state
        if state.best_model_checkpoint == str(staging.folder):
            state.best_model_checkpoint = os.path.join(args.output_dir, staging.final.name)
        has_state = (staging.folder / trainer_module.TRAINER_STATE_NAME).is_file()
        if args.should_save and staging.writes_shared_files and has_state:
            state.save_to_json(str(staging.folder / trainer_module.TRAINER_STATE_NAME))
            paddle.save(args, str(staging.folder / trainer_module.TRAINING_ARGS_NAME))

    def _save_state(
        self, save: Callable[..., None], state: Any, path: str, *signal: Any, **named: Any
    ) -> None:
        merged = isinstance(state, dict) and state and all(map(is_snapshot, state.values()))
        write = write_pdparams if merged and not (signal or named) else save
        self._submit(lambda: write(state, path, *signal, **named), now=True)

    def _submit(self, work: Callable[[], None], now: bool) -> None:
        """Within a checkpoint a failure is held until `_settle`, or other ranks would wait for this one."""
        if now and not self._in_checkpoint:
            return work()
        earlier = self._writes[-1:]

        def unless_an_earlier_failed() -> None:
            for write in earlier:
                write.result()
            with naming_the_file(self._trainer.args.output_dir):
                work()

        if not now:
            self._writes.append(self._thread.submit(unless_an_earlier_failed))
            return
        # On this thread, which is the one that knows its GPU.
        self._writes.append(outcome := Future[None]())
        try:
            unless_an_earlier_failed()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    def _raise_failed_write(self) -> None:
        if self._writes and self._writes[-1].done():
            self._writes[-1].result()

    def _settle(self) -> None:
        """Wait until the last checkpoint is whole on every rank, then delete those past the limit."""
        staging, writes = self._staging, self._writes
        self._staging, self._writes = None, []
        if staging is None:
            for write in writes:
                write.result()
            return
        try:
            with fail_together():
                writes[-1].result()
        except Exception:
            staging.abandon()
            raise
        with fail_together():
            # Over a network file system, ranks that finished together may each have seen the other as busy.
            staging.commit()
        with fail_together():
            # PaddleNLP asks for local rank 0, which a lone process is not, and so never deletes there.
            if self._trainer.args.local_process_index == 0:
                self._delete_old(staging)

    def _delete_old(self, staging: Staging) -> None:
        args, state = self._trainer.args, self._trainer.state
        with replaced(trainer_module, "shutil", Overlay(shutil, rmtree=discard)):
            for folder in {args.output_dir, args.output_signal_dir}:
                # It fails on a best checkpoint that lies elsewhere, as after a resume into a new folder.
                # It compares paths as text, too.
                best = state.best_model_checkpoint
                here = os.path.join(folder, Path(best).name) if best else ""
                with replaced(state, "best_model_checkpoint", here if os.path.isdir(here) else None):
                    self._rotate(use_mtime=True, output_dir=folder)
        shutil.rmtree(staging.root, ignore_errors=True)
