"""A run's `output_dir`: only one run may use it, and what an earlier run has left there stays apart.

The scripts pass three things to the Trainer on its arguments. `asp_inputs` goes into each checkpoint.
`asp_starts_again` has the earlier run set aside when the new one first prunes or steps, and
`asp_starts_from_output` leaves its model in place, because that is the new run's input.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from paddlenlp.trainer import TrainingArguments

from ...runtime.ranks import fail_together
from ...storage.discovery import checkpoints_in
from ...storage.model_folder import files_of_a_run, finish_killed_saves, set_aside
from ...storage.output_folder import locked

INPUTS_FILE = "asp_inputs.json"
INPUTS_FORMAT_VERSION = 1
_LOCK = ".training.lock"


@contextmanager
def claim_output_dir(args: TrainingArguments) -> Iterator[None]:
    """Keep other runs out of `output_dir`, or raise if one is in it. It is collective."""
    with ExitStack() as stack:
        with fail_together():
            if args.process_index == 0:
                Path(args.output_dir).mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(Path(args.output_dir, _LOCK)))
        yield


def save_inputs(args: TrainingArguments, checkpoint: Path) -> None:
    if inputs := getattr(args, "asp_inputs", None):
        record = {"format_version": INPUTS_FORMAT_VERSION, "inputs": inputs}
        (checkpoint / INPUTS_FILE).write_text(json.dumps(record, indent=2))


def set_earlier_run_aside(args: TrainingArguments) -> None:
    """Move an earlier run's model and checkpoints away, so that neither can pass for this run's."""
    if not vars(args).pop("asp_starts_again", False):
        return
    folder = Path(args.output_dir)
    # Ranks take turns, because machines may or may not share the disk.
    for my_turn in (args.process_index == 0, args.local_process_index == 0):
        with fail_together():
            if my_turn and folder.is_dir():
                finish_killed_saves(folder)
                model = [] if getattr(args, "asp_starts_from_output", False) else files_of_a_run(folder)
                set_aside(folder, [*model, *sorted(checkpoints_in(folder))])
