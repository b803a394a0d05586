"""The loss that is estimated without labels, beside the loss by labels, on ladders of damaged models.

DATA holds sentence_polarity/, wikigold/, cranfield/ and python_docs/. The rule's constants are fitted on the
half `fit` of each task's data, and the manual reports the other half. The answerer is in no fit. WORK keeps
the pruned models and every model's outputs, so a second run takes a few minutes.
"""

import argparse
import os
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"

from harness import report
from ladder import LADDERS, LENGTH, RUNGS, Ladder, Rung

from paddlenlp_asp.data.examples import Examples
from paddlenlp_asp.data.samples import Samples
from paddlenlp_asp.data.text import Text
from paddlenlp_asp.models.offloaded import load_offloaded
from paddlenlp_asp.pruning.report import table
from paddlenlp_asp.scoring.scores import Score
from paddlenlp_asp.scoring.verdict import Reference, Verdict
from paddlenlp_asp.tasks import task_of
from paddlenlp_asp.workflows.compress.budget import decide

BUDGETS = (0.005, 0.01, 0.02, 0.05, 0.1)
FACTOR = 1.5


def references_for(ladder: Ladder, half: str, dense: Rung) -> list[Reference]:
    """Return the dense model on the rows without their labels, and with them."""
    rows, task = getattr(ladder, half), task_of(*load_offloaded(ladder.model))
    references = []
    for has_labels in (False, True):
        examples = Examples(Samples(Text(rows), task, LENGTH), has_labels).take(len(rows), float("inf"))
        references.append(Reference(task, examples, dense))
    dense.save()
    return references


def is_near(claimed: float, labelled: Score) -> bool:
    low, high = labelled.loss_interval
    return low <= claimed <= high or labelled.loss / FACTOR <= claimed <= labelled.loss * FACTOR


def passes_wrongly(claimed: Verdict, labelled: Score, perfect: Verdict) -> list[float]:
    """Return the budgets that the model passes, although its loss by labels is clearly over them."""
    return [
        budget
        for budget in BUDGETS
        if decide(claimed, budget, perfect)[0] and labelled.loss_interval[0] > budget
    ]


def climb(name: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    ladder = LADDERS[name](options.data, work := options.work / name)
    without_labels, with_labels = references_for(ladder, options.half, Rung(ladder, "dense", work))
    perfect, rungs = without_labels.verdict(None), []
    for damage in RUNGS:
        model = Rung(ladder, damage, work)
        claimed, labelled = without_labels.verdict(model), with_labels.verdict(model).scores[0]
        model.save()
        estimate, changed = claimed.scores[:2]
        cells = (f"{name}, {labelled.dense:.3f}", damage, f"{changed.loss:.1%}")
        rungs.append(
            {
                "cells": (*cells, estimate.loss_in_words(), labelled.loss_in_words()),
                "is_near": is_near(estimate.loss, labelled),
                "wrong_passes": passes_wrongly(claimed, labelled, perfect),
            }
        )
    return rungs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=LADDERS, default=list(LADDERS))
    parser.add_argument("--half", choices=["fit", "report"], default="report")
    options = parser.parse_args()
    rungs = [rung for name in options.tasks for rung in climb(name, options)]
    rows: list[Any] = [
        ("Model, dense score", "Damage", "Changed", "Estimate", "By labels", "Near", "Wrongly ok at")
    ]
    for rung in rungs:
        rows.append((*rung["cells"], "yes" if rung["is_near"] else "NO", str(rung["wrong_passes"] or "")))
    print(table(rows))
    report("Rungs whose estimate is near", sum(rung["is_near"] for rung in rungs), "", at_least=len(rungs))
    right = sum(not rung["wrong_passes"] for rung in rungs)
    report("Rungs that pass no budget wrongly", right, "", at_least=len(rungs))


if __name__ == "__main__":
    main()
