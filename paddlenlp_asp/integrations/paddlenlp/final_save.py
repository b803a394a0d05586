"""Staging `save_model()`, so that a kill or a full disk leaves the earlier model complete."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from uuid import uuid4

from paddle.distributed import fleet
from paddlenlp.trainer import TrainingArguments

from ...runtime.ranks import all_gather_objects, fail_together
from ...storage.model_folder import STAGING_PREFIX, finish_killed_saves, finish_replacing, replace_model
from ...storage.output_folder import locked
from ...storage.staging import is_first_on_its_disk, mark_busy

_LOCK = ".saving-model.lock"


class Writers:
    """The ranks that write a model's files. The others need not call `save_model`, so they are left out."""

    def __init__(self, args: TrainingArguments) -> None:
        self._groups: list[Any] = []
        if args.enable_auto_parallel or args.should_save_sharding_stage1_model or args.use_expert_parallel:
            self._groups = [None]
        elif args.use_hybrid_parallel and not args.save_on_each_node:
            topology = fleet.get_hybrid_communicate_group()
            groups = [topology.get_model_parallel_group(), topology.get_pipe_parallel_group()]
            groups += [topology.get_sep_parallel_group()] if args.sep_parallel_degree > 1 else []
            self._groups = [group for group in groups if group.nranks > 1]

    def agree(self, value: str) -> str:
        for group in self._groups:
            value = all_gather_objects(value, group)[0]
        return value

    def together(self) -> AbstractContextManager[None]:
        return fail_together(*self._groups) if self._groups else nullcontext()


@contextmanager
def staged_model(folder: Path, writers: Writers, finish_writing: Callable[[], None]) -> Iterator[Path]:
    """Yield an empty folder whose files then replace those in `folder`. It is collective over `writers`."""
    staging = folder / f"{STAGING_PREFIX}{writers.agree(uuid4().hex[:8])}"
    with ExitStack() as stack:
        with writers.together():
            staging.mkdir(parents=True, exist_ok=True)
            mark_busy(staging)
        leads = is_first_on_its_disk(staging)
        with writers.together():
            if leads:
                stack.enter_context(locked(folder / _LOCK, wait=True))
                finish_killed_saves(folder, but=staging)
                (staging / "new").mkdir(parents=True, exist_ok=True)
                # After a failure this gives the space back, and leaves whichever model is current.
                stack.callback(finish_replacing, folder, staging)
        yield staging / "new"
        with writers.together():
            finish_writing()
        with writers.together():
            if leads:
                replace_model(folder, staging)
