"""How a Trainer saves: shards are merged within a budget, and checkpoints are atomic."""

import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import paddle
from paddle.distributed import fleet
from paddle.distributed.communication.group import Group
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer import trainer as trainer_module
from paddlenlp.trainer.trainer_utils import PREFIX_CHECKPOINT_DIR
from paddlenlp.utils.log import logger

from ...errors import naming_write_errors
from ...patches import sharding
from ...patches.saving import naming_single_rank_files, write_shards_through
from ...runtime.patching import Overlay, replaced, wrap
from ...runtime.ranks import fail_together
from ...runtime.tensors import is_snapshot
from ...storage.discovery import step_of
from ...storage.merge import merging_in_chunks
from ...storage.model_folder import replacing_model, together
from ...storage.staging import Staging, discard, name_final_folders
from ...storage.writing import write_pdparams

DEFAULT_MERGE_CHUNK_MB = 256


class Checkpointer:
    """The saving state of one Trainer: the checkpoint in progress, and the writes that are not yet done."""

    def __init__(self, trainer: Trainer) -> None:
        self.in_checkpoint = False
        """Whether the Trainer is inside `_save_checkpoint`."""
        self._holds_failures = False
        self._trainer = trainer
        self._unfinished: Staging | None = None
        self._thread = ThreadPoolExecutor(1)
        self._last_write: Future[None] | None = None
        """Each write waits for the one before, and fails if that has. So the last one stands for all."""
        logger.logger.addFilter(name_final_folders)
        write_shards_through(trainer, self._submit, self.wait)
        wrap(trainer, "_save_ckpt_func", self._write_state)

    @contextmanager
    def merging_on_host(self) -> Iterator[None]:
        """Inside, a save merges shards within `tp_merge_chunk_mb`, and a failed write names its file."""
        args = self._trainer.args
        budget = int(getattr(args, "tp_merge_chunk_mb", DEFAULT_MERGE_CHUNK_MB) * 2**20)
        with (
            merging_in_chunks(args, budget),
            naming_write_errors(args.output_dir),
            naming_single_rank_files(),
        ):
            yield

    @contextmanager
    def atomic_checkpoint(self) -> Iterator[Staging]:
        """Send this step's checkpoint to a staging folder, and rename that when all ranks have finished."""
        trainer = self._trainer
        args = trainer.args
        self.wait()
        staging = Staging(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}")
        staging.begin()
        signals = str(staging.root) if args.output_signal_dir == args.output_dir else args.output_signal_dir
        try:
            with (
                replaced(args, "output_dir", str(staging.root)),
                replaced(args, "output_signal_dir", signals),
                replaced(self, "in_checkpoint", True),
                replaced(self, "_holds_failures", True),
                sharding.copying_only_what_is_saved(trainer),
            ):
                yield staging
            self._forget_staging_path(staging)
        except Exception:
            staging.abandon()
            raise
        self._unfinished = staging
        if args.use_async_save and trainer._async_optimizer_saver.result:
            # Wait for the process in which PaddleNLP has begun to write the optimizer's state.
            self._submit(trainer._async_optimizer_saver.result.get, staging.folder, now=False)
        self._submit(staging.finish, staging.folder, now=False)
        if not (args.use_async_save or "async_save" in args.unified_checkpoint_config):
            self.wait()

    @contextmanager
    def atomic_model(self, folder: Path) -> Iterator[Path]:
        """Send a `save_model` to a staging folder, whose files then replace those in `folder` all at once."""
        writers = _writer_groups(self._trainer.args)
        # An asynchronous checkpoint may still be on its way, and its outcome is kept apart.
        with (
            replaced(self, "_last_write", None),
            replaced(self, "_holds_failures", True),
            replacing_model(folder, writers, self._trainer.asp_folder.own_saves) as staged,
        ):
            yield staged
            with together(writers):
                self._finish_writing()

    def _write_state(
        self, save: Callable[..., None], state: object, path: str, *args: object, **kwargs: object
    ) -> None:
        """Write a state dict with the Trainer's `save`, or without its extra copy if it is on the host."""
        if self._trainer.args.ordered_save_group_size or self._trainer.args.enable_auto_parallel:
            # Here `save` is collective, so no rank may skip it.
            save(state, path, *args, **kwargs)
            return
        is_on_host = isinstance(state, dict) and state and all(map(is_snapshot, state.values()))
        if is_on_host and not (args or kwargs):
            save = write_pdparams
        self._submit(partial(save, state, path, *args, **kwargs), path, now=True)

    def raise_failed_write(self) -> None:
        """Raise the error of a write that has failed in the background. It does not wait."""
        if self._last_write and self._last_write.done():
            self._last_write.result()

    def wait(self) -> None:
        """Wait until the last checkpoint is complete on every rank, then delete those past the limit."""
        staging = self._unfinished
        self._unfinished = None
        if staging is None:
            self._finish_writing()
            return
        try:
            with fail_together():
                self._finish_writing()
        except Exception:
            staging.abandon()
            raise
        with fail_together():
            # Over a network file system, ranks that finished together may each have seen the other as busy.
            staging.commit()
        with fail_together():
            # PaddleNLP asks for local rank 0, which a lone process is not, and so it never deletes there.
            if self._trainer.args.local_process_index == 0:
                self._delete_old(staging)

    def _finish_writing(self) -> None:
        """Wait for this rank's writes, and raise the error of the first that failed."""
        write = self._last_write
        self._last_write = None
        if write:
            write.result()

    def _forget_staging_path(self, staging: Staging) -> None:
        """Write the Trainer's state and arguments again, with the real folder in place of the staging one."""
        args = self._trainer.args
        state = self._trainer.state
        if state.best_model_checkpoint == str(staging.folder):
            state.best_model_checkpoint = os.path.join(args.output_dir, staging.final.name)
        state_file = staging.folder / trainer_module.TRAINER_STATE_NAME
        if args.should_save and staging.writes_shared_files and state_file.is_file():
            state.save_to_json(str(state_file))
            paddle.save(args, str(staging.folder / trainer_module.TRAINING_ARGS_NAME))

    def _submit(self, work: Callable[[], None], path: str | Path, now: bool) -> None:
        """Run `work`, which writes `path`, now or in the background.

        In a save, a failure is held until all ranks have written, or the others would hang.
        """
        if now and not self._holds_failures:
            _write(work, path, None)
        elif now:
            # It runs on this thread, because only this thread has selected the rank's GPU.
            try:
                _write(work, path, self._last_write)
            except Exception as error:
                self._last_write = Future()
                self._last_write.set_exception(error)
        else:
            self._last_write = self._thread.submit(_write, work, path, self._last_write)

    def _delete_old(self, staging: Staging) -> None:
        """Delete the checkpoints past `save_total_limit`, and the staging folder."""
        args = self._trainer.args
        state = self._trainer.state
        best = state.best_model_checkpoint
        # After an asynchronous save, training has gone on.
        step = step_of(staging.final.name)
        for folder in {args.output_dir, args.output_signal_dir}:
            # PaddleNLP compares paths as text, and fails on a best checkpoint in another folder.
            best_here = None
            if best and Path(folder, Path(best).name).is_dir():
                best_here = os.path.join(folder, Path(best).name)
            with (
                replaced(trainer_module, "shutil", Overlay(shutil, rmtree=discard)),
                replaced(state, "global_step", step),
                replaced(state, "best_model_checkpoint", best_here),
            ):
                self._trainer._rotate_checkpoints(output_dir=folder)
        shutil.rmtree(staging.root, ignore_errors=True)


def _writer_groups(args: TrainingArguments) -> list[Group | None]:
    """Return the groups of the ranks that write a model's files. The others need not call `save_model`."""
    if args.enable_auto_parallel or args.should_save_sharding_stage1_model or args.use_expert_parallel:
        return [None]
    if not args.use_hybrid_parallel or args.save_on_each_node:
        return []
    topology = fleet.get_hybrid_communicate_group()
    groups = [topology.get_model_parallel_group(), topology.get_pipe_parallel_group()]
    if args.sep_parallel_degree > 1:
        groups.append(topology.get_sep_parallel_group())
    return [group for group in groups if group.nranks > 1]


def _write(work: Callable[[], None], path: str | Path, earlier: Future[None] | None) -> None:
    """Run `work`, which writes `path`, unless the `earlier` write fails."""
    if earlier:
        earlier.result()
    with naming_write_errors(path):
        work()
