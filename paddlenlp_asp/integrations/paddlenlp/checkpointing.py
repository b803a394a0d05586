"""How a Trainer saves: shards are merged within a budget, and checkpoints are atomic."""

import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.communication.group import Group
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer import trainer as trainer_module
from paddlenlp.trainer.trainer_utils import PREFIX_CHECKPOINT_DIR
from paddlenlp.utils.log import logger

from ...errors import naming_write_errors
from ...patches import sharding
from ...patches.saving import naming_single_rank_files, pending_optimizer_write, write_shards_through
from ...runtime.patching import Overlay, replaced
from ...runtime.ranks import fail_together
from ...runtime.tensors import is_snapshot
from ...storage.merge.slices import gathering_with
from ...storage.merge.split_param import SplitMerge
from ...storage.merge.tensor_parallel import merging_with
from ...storage.merge.tensors import merge_tensor
from ...storage.model_folder import replacing_model, together
from ...storage.staging import Staging, discard, name_final_folders
from ...storage.writing import write_pdparams

DEFAULT_MERGE_CHUNK_MB = 256


class Checkpointer:
    """The saving state of one Trainer: the checkpoint in progress, and the writes that are not yet done."""

    def __init__(self, trainer: Trainer) -> None:
        self.in_checkpoint = False
        self._holds_failures = False
        self._trainer = trainer
        self._unfinished: Staging | None = None
        self._thread = ThreadPoolExecutor(1)
        self._writes: list[Future[None]] = []
        self._saved_folders: set[Path] = set()
        logger.logger.addFilter(name_final_folders)
        write_shards_through(trainer, self._submit, self.wait)

    @contextmanager
    def merging_on_host(self) -> Iterator[None]:
        merge = partial(merge_tensor, budget=self._budget())
        model, folder = self._trainer.model, self._trainer.args.output_dir
        with merging_with(merge, model), naming_write_errors(folder), naming_single_rank_files():
            yield

    @contextmanager
    def atomic_checkpoint(self) -> Iterator[Staging]:
        """Send this step's checkpoint to a staging folder, and rename that when all ranks have finished."""
        trainer, args = self._trainer, self._trainer.args
        self.wait()
        staging = Staging(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}")
        staging.begin()
        options = args.unified_checkpoint_config
        joins_tensor_parallel = args.tensor_parallel_degree > 1 and "ignore_merge_optimizer" not in options
        split = SplitMerge(self._budget(), joins_tensor_parallel, "remove_master_weight" not in options)
        signals = str(staging.root) if args.output_signal_dir == args.output_dir else args.output_signal_dir
        try:
            with (
                replaced(args, "output_dir", str(staging.root)),
                replaced(args, "output_signal_dir", signals),
                replaced(self, "in_checkpoint", True),
                replaced(self, "_holds_failures", True),
                gathering_with(split.gather, split.around_tensor_parallel_merge),
                sharding.copying_only_what_is_saved(trainer),
            ):
                yield staging
            self._forget_staging_path(staging)
        except Exception:
            staging.abandon()
            raise
        self._unfinished = staging
        if pending := pending_optimizer_write(trainer):
            self._submit(pending, staging.folder, now=False)
        self._submit(staging.finish, staging.folder, now=False)
        if not (args.use_async_save or "async_save" in options):
            self.wait()

    @contextmanager
    def atomic_model(self, folder: str) -> Iterator[str]:
        """Send a `save_model` to a staging folder, whose files then replace those in `folder` all at once."""
        path = Path(folder).resolve()
        writers = _writer_groups(self._trainer.args)
        # An asynchronous checkpoint may still be on its way, and its outcome is kept apart.
        with (
            replaced(self, "_writes", []),
            replaced(self, "_holds_failures", True),
            replacing_model(Path(folder), writers, is_own=path in self._saved_folders) as staged,
        ):
            yield str(staged)
            with together(writers):
                for write in self._writes:
                    write.result()
        self._saved_folders.add(path)

    def write_state(self, save: Any, state: Any, path: str, *args: Any, **kwargs: Any) -> None:
        """Write a state dict with the Trainer's `save`, or without its extra copy if it is on the host."""
        if self._trainer.args.ordered_save_group_size or self._trainer.args.enable_auto_parallel:
            return save(state, path, *args, **kwargs)
        merged = isinstance(state, dict) and state and all(map(is_snapshot, state.values()))
        write = write_pdparams if merged and not (args or kwargs) else save
        self._submit(partial(write, state, path, *args, **kwargs), path, now=True)

    def raise_failed_write(self) -> None:
        if self._writes and self._writes[-1].done():
            self._writes[-1].result()

    def wait(self) -> None:
        """Wait until the last checkpoint is complete on every rank, then delete those past the limit."""
        staging, writes = self._unfinished, self._writes
        self._unfinished, self._writes = None, []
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
            # PaddleNLP asks for local rank 0, which a lone process is not, and so it never deletes there.
            if self._trainer.args.local_process_index == 0:
                self._delete_old(staging)

    def _budget(self) -> int:
        return int(getattr(self._trainer.args, "tp_merge_chunk_mb", DEFAULT_MERGE_CHUNK_MB) * 2**20)

    def _forget_staging_path(self, staging: Staging) -> None:
        args, state = self._trainer.args, self._trainer.state
        if state.best_model_checkpoint == str(staging.folder):
            state.best_model_checkpoint = os.path.join(args.output_dir, staging.final.name)
        state_file = staging.folder / trainer_module.TRAINER_STATE_NAME
        if args.should_save and staging.writes_shared_files and state_file.is_file():
            state.save_to_json(str(state_file))
            paddle.save(args, str(staging.folder / trainer_module.TRAINING_ARGS_NAME))

    def _submit(self, work: Callable[[], None], path: str | Path, now: bool) -> None:
        """Write `path`. In a save, a failure is held until all have written, or other ranks would hang."""
        earlier = self._writes[-1:] if self._holds_failures or not now else []

        def write_unless_an_earlier_failed() -> None:
            for write in earlier:
                write.result()
            with naming_write_errors(path):
                work()

        if not now:
            self._writes.append(self._thread.submit(write_unless_an_earlier_failed))
        elif not self._holds_failures:
            write_unless_an_earlier_failed()
        else:
            # It runs on this thread, because only this thread has selected the rank's GPU.
            self._writes.append(outcome := Future[None]())
            try:
                write_unless_an_earlier_failed()
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

    def _delete_old(self, staging: Staging) -> None:
        args, state = self._trainer.args, self._trainer.state
        # After an asynchronous save, training has gone on.
        step = int(staging.final.name.partition("-")[2])
        with (
            replaced(trainer_module, "shutil", Overlay(shutil, rmtree=discard)),
            replaced(state, "global_step", step),
        ):
            for folder in {args.output_dir, args.output_signal_dir}:
                # PaddleNLP compares paths as text, and fails on a best checkpoint in another folder.
                best = state.best_model_checkpoint
                here = os.path.join(folder, Path(best).name) if best else ""
                with replaced(state, "best_model_checkpoint", here if os.path.isdir(here) else None):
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
