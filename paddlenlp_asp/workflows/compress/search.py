"""The search for the sparsest model within the budget.

The remedies come in the order of what they cost the user. A longer recovery costs only this run's time, an
activation in float costs some speed, and a dense layer costs sparsity, which is the aim.
"""

import shutil
import sys
from dataclasses import dataclass
from functools import cache, cached_property
from glob import escape
from pathlib import Path
from typing import Any

from ...metadata import model_metadata, settings_of
from ...models.offloaded import load_offloaded
from ...models.source import Name
from ...pruning.prune import calibration_tokens
from ...pruning.sparse_model import SparseModel
from ...scoring.verdict import AT_CHANCE
from ...storage.discovery import checkpoints_in
from ...storage.journal import Journal, run_stage
from ...storage.output_folder import atomic_folder
from ...tasks.batches import first_tokens, in_batches, samples_in, tokens_in
from ..common import FailedRun
from ..prune import prune
from ..recover import recover
from ..sensitivity import layer_costs
from .budget import can_tell, decide, next_dense_layers
from .job import STEP_TOKENS, Job
from .progress import Progress
from .shipping import Shipper, runner_of

_FIRST_STEPS = 250
# A longer recovery divides the loss by about the first, and hardly ever by more than the second.
_USUAL_GAIN, _MOST_GAIN = 1.3, 2
# If the first recovery removes less than this share of the distance, a longer one gains too little to show.
_LEAST_PROGRESS = 0.05
# While a longer recovery is still to come, no more than this share of the activations goes into float.
_EARLY_FLOAT_SHARE = 0.25
_LAYER_TOKENS = 2048


@dataclass(frozen=True)
class Attempt:
    folder: Path
    checkpoint: Name
    """The model that was exported."""
    steps: int
    dense_layers: list[str]
    sparse_share: float
    float_layers: list[str]
    loss: float
    """Of the exported file, on the part of the text to choose by. So are those below."""
    claim: str
    is_within_budget: bool
    is_chosen: bool
    """Whether it is within the budget by a margin."""
    excess: float
    """The loss that is left to remove, as a multiple of the budget. Up to 1 is within it."""


class Search:
    def __init__(self, job: Job, journal: Journal) -> None:
        self.job, self.journal, self.attempts = job, journal, list[Attempt]()
        self.shipper = Shipper(job, journal)
        self.reported = cache(lambda folder: job.reporting.judge(runner_of(folder)))
        """What `ScoringText.judge` gives for an export, on the part of the text for the report."""
        scored = tokens_in(job.choosing.examples(1))
        calibrated = min(calibration_tokens(job.sparse), tokens_in(job.samples))
        self.progress = Progress(
            scoring=2 * scored, pruning=calibrated, recovering=0, exporting=scored, reporting=scored
        )

    def run(self) -> Attempt:
        """Return the first attempt that is within the budget, or else the one that comes nearest."""
        job, dense_layers = self.job, list[str]()
        print("Checking that the model can be exported.", file=sys.stderr)
        self.shipper.dense_folder()
        with self.progress.stage("scoring", "Scoring the dense model"):
            perfect = [part.perfect for part in (job.choosing, job.reporting)]
        if not all(verdict.scores[0].beats_chance for verdict in perfect):
            raise FailedRun(
                f"{job.model} is {AT_CHANCE} Check that they fit its classes, or give more of them."
            )
        if job.is_pruned:
            return self._attempt(dense_layers, [], 1)
        if job.budget is None:
            return self._attempt(dense_layers, [job.most_steps], 1)
        first = min(_FIRST_STEPS, job.most_steps)
        if not all(can_tell(verdict, job.budget) for verdict in perfect):
            return self._attempt(dense_layers, [first], 1)
        while True:
            distances = self._recovered(dense_layers, [first])[1]
            may_extend = job.most_steps > first and min(distances) < (1 - _LEAST_PROGRESS) * distances[0]
            attempt = self._attempt(dense_layers, [first], _EARLY_FLOAT_SHARE if may_extend else 1)
            if self._passes(attempt):
                return attempt
            if may_extend and attempt.excess <= _MOST_GAIN:
                attempt = self._attempt(dense_layers, [first, job.most_steps], 1)
                if self._passes(attempt):
                    return attempt
            elif job.most_steps > first:
                why = "the loss is too far over the budget" if may_extend else "the first has hardly helped"
                print(f"A longer recovery is skipped, because {why}.", file=sys.stderr)
            left = attempt.excess / (_USUAL_GAIN if may_extend and attempt.steps == first else 1)
            more = next_dense_layers(self.layers, job.block_sizes(), dense_layers, left)
            if not more:
                print("The search ends: more dense layers are not expected to be enough.", file=sys.stderr)
                within = (one for one in self.attempts if one.is_within_budget)
                return next(within, None) or min(self.attempts, key=lambda one: one.loss)
            dense_layers = dense_layers + more

    @cached_property
    def layers(self) -> list[dict[str, Any]]:
        """Each weight's `name`, its `cost` when it alone is pruned, and the `unit` that shares that cost."""
        job = self.job

        def measure() -> list[dict[str, Any]]:
            model = load_offloaded(self._pruned([]))[0]
            sparse = SparseModel(model, settings_of(model_metadata(model), {}), checks=False)
            batches = in_batches(first_tokens(samples_in(job.choosing.examples(1)), _LAYER_TOKENS))
            return [
                {"name": one["name"], "cost": max(one[job.task.measure], 0), "unit": one["unit"]}
                for one in layer_costs(job.network, sparse, job.task, batches)
            ]

        return [] if job.is_pruned else run_stage(self.journal.folder("layers"), measure)

    def _passes(self, attempt: Attempt) -> bool:
        """The part to report on is read only for a model that the other part has chosen."""
        if not attempt.is_chosen:
            return False
        ok, why = decide(self.reported(attempt.folder)[0], self.job.budget, self.job.reporting.perfect)
        if not ok:
            print(f"But it fails on the text for the report. {why}", file=sys.stderr)
        return ok

    def _attempt(self, dense_layers: list[str], recoveries: list[int], float_share: float) -> Attempt:
        job, sizes = self.job, self.job.block_sizes()
        model = job.model if job.is_pruned else self._recovered(dense_layers, recoveries)[0]
        folder = self.journal.folder(
            "shipped", dense_layers, recoveries, job.format, job.target, job.budget, float_share
        )

        def ship() -> dict[str, Any]:
            title = f"Exporting as {job.format}, and scoring the export"
            with self.progress.stage("exporting", title), atomic_folder(folder, exist_ok=True) as new:
                return self.shipper.ship(model, new, float_share)

        sparse = [name for name in job.sparse.report.pruned if name not in dense_layers]
        share = sum(sizes[name] for name in sparse) / sum(sizes.values())
        attempt = Attempt(folder, model, sum(recoveries), dense_layers, share, **run_stage(folder, ship))
        self.attempts.append(attempt)
        print(f"Attempt {len(self.attempts)} is {share:.0%} sparse. {attempt.claim}", file=sys.stderr)
        return attempt

    def _pruned(self, dense_layers: list[str]) -> Path:
        job, folder = self.job, self.journal.folder("pruned", dense_layers)
        title = f"Pruning, with {len(dense_layers)} weights left dense" if dense_layers else "Pruning"

        def run() -> None:
            # A run may have been stopped just as it had pruned.
            if folder.is_dir():
                return
            with self.progress.stage("pruning", title):
                prune(
                    job.model,
                    calibration_file=job.text,
                    output_dir=folder,
                    exclude=[*job.sparse.settings.exclude, *map(escape, dense_layers)],
                    num_samples=job.num_samples,
                    max_seq_length=job.max_seq_length,
                )

        run_stage(folder, run)
        return folder

    def _recovered(self, dense_layers: list[str], recoveries: list[int]) -> tuple[Path, list[float]]:
        """Run the last of `recoveries`. Return the model, and its distances from the teacher on the way."""
        job, (*earlier, steps) = self.job, recoveries
        self.progress.tokens["recovering"] = STEP_TOKENS * steps
        model = (
            self.journal.folder("recovery", dense_layers, earlier) if earlier else self._pruned(dense_layers)
        )
        folder = self.journal.folder("recovery", dense_layers, recoveries)

        def train() -> list[float]:
            with self.progress.stage("recovering", f"Recovering for {steps:,} steps"):
                result = recover(
                    model,
                    teacher=job.model,
                    train_file=job.text,
                    output_dir=folder,
                    max_steps=steps,
                    max_seq_length=job.max_seq_length,
                    batch_tokens=STEP_TOKENS,
                )
            return result.distances

        distances = run_stage(folder, train)
        for name in checkpoints_in(folder):
            shutil.rmtree(folder / name)
        return folder, distances
