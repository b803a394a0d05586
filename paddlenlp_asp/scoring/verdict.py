"""The verdict on a sparse model, with which every run that prunes ends."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from paddle import nn

from ..errors import printable
from ..files import Json, write_record
from ..pruning.report import table
from ..pruning.sparse_model import is_pruned
from ..tasks.base import Task
from ..tasks.generate import Generate
from ..tasks.metrics import EncodedExample, Metric
from .language_model import GENERAL, general_metrics, general_replies
from .scores import ESTIMATE, WORST_CLASS, Runner, Score, answers_of, figure, scores_between

# What a model is compared with: its dense original, or a model that was pruned already.
DENSE = "dense"
GIVEN = "given"
SCORED_ROWS = 2000
"""The most examples that the verdict at the end of a run reads."""
AT_CHANCE = "not clearly better than chance on these labels."
# Without a budget, a model is clearly worse if it has clearly lost this much, or added the second to a cost.
_CLEAR_LOSS = 0.02
_CLEAR_RISE = 0.1
# What one class, or a language model's general text, may lose where the budget is no wider.
_MOST_OF_A_PART = 0.2


@dataclass(frozen=True)
class Results:
    """One model's metrics, and for a language model its reply to each built-in prompt."""

    metrics: list[Metric]
    replies: dict[str, str] = field(default_factory=dict)

    @classmethod
    def with_general_test(cls, task: Task, model: Runner, metrics: list[Metric]) -> "Results":
        """Return `metrics`, and for a language model its test on built-in text, if it can read that."""
        if isinstance(task, Generate):
            general = general_metrics(task, model)
            if general:
                return cls(metrics + general, general_replies(task, model))
        return cls(metrics)


@dataclass(frozen=True)
class Verdict:
    """A model's scores beside those of its `reference`. Without scores, `basis` says why there are none."""

    basis: str
    """What was scored, such as "500 held-out examples"."""
    scores: list[Score] = field(default_factory=list)
    continuations: list[dict[str, str]] = field(default_factory=list)
    """For a language model, both models' replies to each built-in prompt."""
    reference: str = DENSE
    change_tolerance: float = 1
    """As in `Task`."""
    answers: list[tuple[EncodedExample, object, object]] = field(
        default_factory=list, repr=False, compare=False
    )
    """If it comes from a `Reference`: each example, with that one's answer and the model's own."""

    @classmethod
    def between(
        cls, task: Task, dense: Results, own: Results, basis: str, reference: str = DENSE
    ) -> "Verdict":
        """Compare a model's `own` results with those of the reference on the same examples."""
        if not own.metrics:
            return cls("no text was held out. To measure the loss, run compare.")
        continuations = [
            {"prompt": prompt, "dense": reply, "pruned": own.replies[prompt]}
            for prompt, reply in dense.replies.items()
        ]
        scores = scores_between(dense.metrics, own.metrics)
        return cls(basis, scores, continuations, reference, task.change_tolerance)

    @property
    def changed(self) -> Score | None:
        """If the main score is an estimate, the score whose loss is the plain share of changed answers."""
        if self.scores[0].metric == ESTIMATE:
            return self.scores[1]
        return None

    def limits(self, budget: float) -> list[tuple[Score, float]]:
        """Return the scores that `budget` is for, each with the most that it may lose."""
        limits = [(self.scores[0], budget)]
        if self.changed:
            limits.append((self.changed, self.change_tolerance * budget))
        return limits

    def lost_part(self, budget: float) -> Score | None:
        """Return the score of the class, or of the general text, that is clearly lost."""
        limit = max(budget, _MOST_OF_A_PART)
        for score in self.scores:
            if score.metric in (WORST_CLASS, GENERAL) and score.loss_interval[0] > limit:
                return score
        return None

    @property
    def is_clearly_worse(self) -> bool:
        """Whether even the low end of a loss's interval is more than a user would accept."""
        if not (self.scores and self.scores[0].beats_chance):
            return False
        if self.lost_part(0):
            return True
        budget = _CLEAR_RISE if self.scores[0].is_cost else _CLEAR_LOSS
        return any(score.loss_interval[0] > limit for score, limit in self.limits(budget))

    def claim(self) -> str:
        """Return the main score's loss in a sentence, after that of a part which is clearly lost."""
        main = self.scores[0]
        sentence = _in_words(main)
        if self.changed:
            sentence = (
                f"The estimated loss is {main.loss_in_words()}, "
                f"and {self.changed.loss:.1%} of the answers have changed."
            )
        part = self.lost_part(0)
        if part and part is not main:
            return f"{_in_words(part)} {sentence}"
        return sentence

    def sentence(self, next_step: str = "") -> str:
        """Return the line that a run ends with. `next_step` is for a model that is clearly worse."""
        if not self.scores:
            return f"No verdict: {self.basis}"
        if not self.scores[0].beats_chance:
            return f"No verdict: the {self.reference} model is {AT_CHANCE}"
        worse = f"clearly worse than the {self.reference} one. {self.claim()}"
        if self.is_clearly_worse:
            return f"This model is {worse} {next_step}".strip()
        if self.scores[0].loss_interval[1] > _MOST_OF_A_PART:
            return f"No verdict: there is too little text to tell whether this model is {worse}"
        return f"On {self.basis}, this model is not {worse}"

    def rows(self) -> list[tuple[str, ...]]:
        """Return the scores as a table, with its headings first."""
        rows = [
            (printable(score.title), figure(score.dense), figure(score.pruned), score.loss_in_words())
            for score in self.scores
        ]
        return [(f"On {self.basis}", self.reference.title(), "Sparse", "Loss (95% interval)"), *rows]

    def details(self) -> list[str]:
        """Return the lines that put the two models side by side."""
        if not self.scores:
            return []
        lines = [table(self.rows())]
        if self.reference == GIVEN:
            lines.append("The given model was pruned already, so what that has cost is not measured.")
        for replies in self.continuations:
            lines.append("{prompt}\n  {:8}{dense!r}\n  sparse  {pruned!r}".format(self.reference, **replies))
        return lines

    def describe(self, next_step: str = "") -> str:
        """Return the end of a run's output. If the model is clearly worse, the last line has `next_step`."""
        return "\n".join([*self.details(), printable(self.sentence(next_step))])

    def ending(self, lines: list[str], next_step: str) -> str:
        """Return a command's `lines` and this verdict. It ends with `next_step`, whatever the verdict is."""
        text = "\n".join([*lines, self.describe(next_step)])
        if not self.is_clearly_worse:
            text += f"\n{next_step}"
        return text

    def to_dict(self) -> Json:
        """Return the keys of a result. They hold none of the user's text."""
        values = {"verdict": self.sentence(), "clearly_worse": self.is_clearly_worse}
        if not self.scores:
            return values
        values |= asdict(self.scores[0])
        changed = self.changed.loss if self.changed else None
        return values | {
            "changed": changed,
            "compared_with": self.reference,
            "scores": {score.metric: asdict(score) for score in self.scores[::-1]},
            "continuations": self.continuations,
        }

    def save(self, folder: str | Path) -> None:
        """Write `asp_results.json` into `folder`."""
        write_record(Path(folder, "asp_results.json"), self.to_dict())


class Reference:
    """The model to compare with, on examples that nothing learns from.

    It is measured at once, because pruning changes a model in place.
    """

    def __init__(self, task: Task, examples: list[EncodedExample], model: Runner, name: str = DENSE) -> None:
        self.task = task
        self.name = name
        self.examples = [] if task.obstacle() else examples
        (self.answers,) = answers_of(task, self.examples, model)
        self.results = self._results(model, self.answers)

    def verdict(self, model: Runner | None) -> Verdict:
        """Return the verdict on `model`, or for None on the reference itself."""
        if self.task.obstacle():
            return Verdict(self.task.obstacle())
        answers = self.answers
        results = self.results
        if model is not None:
            (answers,) = answers_of(self.task, self.examples, model)
            results = self._results(model, answers)
        basis = f"{len(self.examples):,} held-out examples" if self.examples else "built-in text"
        verdict = Verdict.between(self.task, self.results, results, basis, self.name)
        return replace(verdict, answers=list(zip(self.examples, self.answers, answers, strict=True)))

    def _results(self, model: Runner, answers: list[Any]) -> Results:
        metrics = self.task.metrics(self.examples, self.answers, answers) if answers else []
        return Results.with_general_test(self.task, model, metrics)


def reference_name(model: nn.Layer) -> str:
    """Return what to call the model that another is compared with."""
    return GIVEN if is_pruned(model) else DENSE


def _in_words(score: Score) -> str:
    return (
        f"{score.title} goes from {figure(score.dense)} to {figure(score.pruned)}, "
        f"a loss of {score.loss_in_words()}."
    )
