"""The search for the sparsest model within the budget.

The remedies come in the order of what they cost the user. A recovery costs only this run's time, and a dense
layer costs sparsity, which is the aim. A remedy is tried only if the measured loss is within its reach.
"""

import shutil
from dataclasses import dataclass
from functools import cache, cached_property, partial
from operator import attrgetter
from pathlib import Path

from ...files import Json
from ...models.offloaded import load_offloaded, save_in_source_format
from ...models.source import Name
from ...runtime.ranks import rank_and_count
from ...scoring.verdict import AT_CHANCE
from ...storage.discovery import checkpoints_in
from ...storage.journal import run_stage
from ...storage.output_folder import atomic_folder
from ...tasks.batches import first_tokens, samples_in, tokens_in
from ..common import FailedRun
from ..sensitivity import layer_costs
from .budget import can_tell, decide, next_dense_layers, share_of
from .job import STEP_TOKENS, Job
from .progress import Progress
from .ranks import order, pruned_model, recover_model
from .shipping import export_and_score, export_dense, runner_of

_FIRST_STEPS = 250
# A short recovery divides the loss by about the first, and a long one hardly ever by more than the second.
_USUAL_GAIN = 1.3
_MOST_GAIN = 2
# A recovery that has gained less than this is not run again.
_LEAST_GAIN = 1.05
_LAYER_TOKENS = 2048


@dataclass(frozen=True)
class Attempt:
    """One exported model, with its score on the part of the text to choose by."""

    folder: Path
    checkpoint: Name
    """The model that was exported."""
    recoveries: list[int]
    dense_layers: list[str]
    sparse_share: float
    loss: float
    claim: str
    is_within_budget: bool
    excess: float
    """The loss as a multiple of the budget. Up to 1 is within it by a margin."""


class Search:
    """Makes attempts until one is within the budget. Each stage is kept in the job's journal.

    A list of `recoveries` has the steps of each, such as [250, 1500] for a short one and then a long one.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.attempts: list[Attempt] = []
        self._dense_layers: list[str] = []
        self.judge_for_report = cache(lambda folder: job.reporting.judge(runner_of(folder)))
        """Judges the export in a folder on the part of the text for the report."""
        # The time left is estimated from each stage's tokens. The dense model is scored on both parts of the
        # text, each at its first size. `_recover` fills in its own tokens.
        scored = tokens_in(job.choosing.examples(1))
        calibrated = tokens_in(job.calibration)
        self.progress = Progress(
            scoring=2 * scored, pruning=calibrated, recovering=0, exporting=scored, reporting=scored
        )

    def run(self) -> Attempt:
        """Return the first attempt that is within the budget, or else the one that comes nearest."""
        job = self.job
        print("Checking that the model can be exported.")
        export_dense(job)
        with self.progress.stage("scoring", "Scoring the dense model"):
            verdicts = [job.choosing.dense_verdict, job.reporting.dense_verdict]
        if not all(verdict.scores[0].beats_chance for verdict in verdicts):
            raise FailedRun(
                f"{job.model} is {AT_CHANCE} Check that they fit its classes, or give more of them."
            )
        if job.is_pruned:
            return self._attempt([])
        if job.budget is None:
            return self._attempt([job.most_steps])
        if not all(can_tell(verdict, job.budget) for verdict in verdicts):
            # No model can pass on so little text, so one attempt does.
            return self._attempt([])
        return self._try_remedies()

    @cached_property
    def layers(self) -> list[Json]:
        """Each weight's `name`, its `cost` when it alone is pruned, and the `unit` that shares that cost."""
        job = self.job
        if job.is_pruned:
            return []

        def measure() -> list[Json]:
            model, _ = load_offloaded(self._prune([]))
            samples = first_tokens(samples_in(job.choosing.examples(1)), _LAYER_TOKENS)
            return [
                {"name": layer["name"], "cost": max(layer[job.task.measure], 0), "unit": layer["unit"]}
                for layer in layer_costs(job.network, model, job.task, samples)
            ]

        return run_stage(job.journal.folder("layers"), measure)

    def _try_remedies(self) -> Attempt:
        """Recover where that is expected to be enough, and leave more layers dense where it is not."""
        job = self.job
        short = [min(_FIRST_STEPS, job.most_steps)]
        gain = _USUAL_GAIN
        attempt = self._attempt([])
        while not self._passes(attempt):
            excess = attempt.excess
            helps = gain >= _LEAST_GAIN
            if helps and not attempt.recoveries:
                if excess <= _MOST_GAIN:
                    attempt = self._attempt(short)
                    if attempt.excess > 1:
                        gain = excess / attempt.excess
                    continue
                excess /= gain
            # The long recovery gains about as much again as the short one.
            if helps and attempt.recoveries == short and job.most_steps > _FIRST_STEPS and excess <= gain:
                attempt = self._attempt([*short, job.most_steps])
                continue

            more = next_dense_layers(self.layers, job.block_sizes(), self._dense_layers, excess)
            if not more:
                print("No further remedy is expected to be enough, so the best attempt is reported.")
                return self._nearest_attempt()
            self._dense_layers += more
            attempt = self._attempt(short if helps else [])
        return attempt

    def _nearest_attempt(self) -> Attempt:
        for attempt in self.attempts:
            if attempt.is_within_budget:
                return attempt
        return min(self.attempts, key=attrgetter("loss"))

    def _passes(self, attempt: Attempt) -> bool:
        """Return whether both parts of the text accept it. The report's is read only if the other does."""
        if attempt.excess > 1:
            if attempt.is_within_budget:
                print("But it has no margin to spare.")
            return False
        verdict = self.judge_for_report(attempt.folder)
        ok, reason = decide(verdict, self.job.budget, self.job.reporting.dense_verdict)
        if not ok:
            print(f"But it fails on the text for the report. {reason}")
        return ok

    def _attempt(self, recoveries: list[int]) -> Attempt:
        """Prune, recover, export and score. A model that came pruned is only exported."""
        job = self.job
        dense_layers = self._dense_layers.copy()
        model = job.model
        if recoveries:
            model = self._recover(recoveries)
        elif not job.is_pruned:
            model = self._prune(dense_layers)
        folder = job.journal.folder(
            "shipped", dense_layers, recoveries, job.format, job.target, job.wanted.dtype, job.budget
        )

        def ship() -> Json:
            title = f"Exporting as {job.format}, and scoring the export"
            with self.progress.stage("exporting", title), atomic_folder(folder, exist_ok=True) as new:
                return export_and_score(job, model, new)

        share = share_of(set(job.sparse.report.pruned).difference(dense_layers), job.block_sizes())
        attempt = Attempt(folder, model, recoveries, dense_layers, share, **run_stage(folder, ship))
        self.attempts.append(attempt)
        print(f"Attempt {len(self.attempts)} is {share:.0%} sparse. {attempt.claim}")
        return attempt

    def _prune(self, dense_layers: list[str]) -> Path:
        """Prune all but `dense_layers`, and return the model's folder.

        The journal has each block by the names of its pruned weights, so only a block with a new dense layer
        is calibrated again.
        """
        job = self.job
        folder = job.journal.folder("pruned", dense_layers)
        title = "Pruning"
        if dense_layers:
            title += f", with {len(dense_layers)} weights left dense"

        def write() -> None:
            with self.progress.stage("pruning", title):
                order(pruned_model, dense_layers)
                sparse, tokenizer = pruned_model(job, dense_layers)
                with atomic_folder(folder, exist_ok=True) as new:
                    save_in_source_format(sparse, tokenizer, new)

        run_stage(folder, write)
        return folder

    def _recover(self, recoveries: list[int]) -> Path:
        """Run the last of `recoveries`, and return the model's folder."""
        job = self.job
        *earlier, steps = recoveries
        self.progress.tokens["recovering"] = STEP_TOKENS * steps
        model = self._prune(self._dense_layers)
        # Another number of ranks has another schedule, and could not go on from a checkpoint.
        folder_of = partial(job.journal.folder, "recovery", rank_and_count()[1], self._dense_layers)
        if earlier:
            model = folder_of(earlier)
        folder = folder_of(recoveries)

        def train() -> None:
            with self.progress.stage("recovering", f"Recovering for {steps:,} steps"):
                order(recover_model, model, folder, steps)
                recover_model(job, model, folder, steps)

        run_stage(folder, train)
        for name in checkpoints_in(folder):
            shutil.rmtree(folder / name)
        return folder
