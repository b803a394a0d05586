"""What a save and a step cost on the simulated device in each parallel mode, beside the stock Trainer.

The model has the matrices of Llama 3 8B at 1/256 of their size, and buckets and budgets are scaled alike.
Name modes to run only those. The figures are counts, and repeat exactly.
"""

import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from harness import chosen_names, report

# isort: split
from tests.device import costs


def measure(count: int, entry: str, flags: dict[str, Any]) -> SimpleNamespace:
    with tempfile.TemporaryDirectory() as folder:
        return costs.measure(count, Path(folder), entry, **flags)


def compare(mode: str) -> None:
    count, flags = costs.MODES[mode]
    ours, stock = measure(count, "flags", flags), measure(count, "stock", flags)
    print(f"{mode}, {count} rank(s)")
    report("  device peak in a save, against a step's", ours.save_against_step, "x", at_most=1.05)
    report("    stock", stock.save_against_step, "x")
    report("  copied to the host, against the checkpoint", ours.copied_against_size, "x", at_most=1.25)
    report("    stock", stock.copied_against_size, "x")
    report("  device peak in a resume, against a fresh run's", ours.resume_against_fresh_run, "x")
    report("    stock", stock.resume_against_fresh_run, "x")
    report("  copies to the host in a step, beyond stock's", ours.copies_in_step - stock.copies_in_step, "")
    report("  in a log line, beyond stock's", ours.copies_in_log - stock.copies_in_log, "")


if __name__ == "__main__":
    for name in chosen_names(costs.MODES, __doc__):
        compare(name)
