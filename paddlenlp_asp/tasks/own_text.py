"""Text that a dense language model writes itself, from which its pruned copy relearns what it knew.

A user's text is narrow, and a model that is fitted to it alone forgets everything else. What the model writes
covers what it knows. A chat model writes questions and answers through its template, and prose too.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor
from paddlenlp.transformers import PretrainedModel
from tqdm import tqdm

from ..errors import ASPError, summary, warn_once
from ..masks.arrays import to_host
from ..models.config import longest_input
from ..models.families import family_of
from ..parallel.split import ModelSplit
from ..patches.decoding import decoding_in_place
from ..patches.slow_kernels import avoiding_slow_kernels
from ..runtime.layers import evaluating_with, sum_of_weights
from ..runtime.offload import fetched, has_room_for, keep_on_device
from ..runtime.ranks import all_gather_objects, fail_together, rank_and_count
from ..storage.journal import Journal, is_finished, record_stage, stage_result
from ..texts import Chat
from .base import Task
from .encoding import chat_ids, shared_length
from .generate import Generate
from .sample_maker import Sample, SampleMaker

OWN_TEXT_FOLDER = "asp_own_text"
"""Its place in a training run's folder."""
MOST_TOKENS = 1 << 19
"""How much each replica writes for a training run, however long that is."""
UNSEEN = 1
"""The seed of text to score on. The text to learn from has the seed 0."""
# Short samples cover more subjects, and each token of a long one takes more time.
LENGTH = 128
_BATCH_SIZE = 128
_ANSWER_TEMPERATURE = 0.8
# A question begins with any of the likeliest so many tokens. Otherwise two may begin nine in ten.
_FIRST_TOKENS = 32
# Of a chat model's samples, every so many is prose.
_PROSE_EVERY = 4
_UNWRITTEN = -1


def can_write(task: Task) -> bool:
    """Return whether a task's model can write text. Other families have caches of other forms."""
    if not (isinstance(task, Generate) and task.tokenizer and family_of(task.config)):
        return False
    return not getattr(task.config, "sequence_parallel", False)


@dataclass
class OwnText:
    """A dense model's text. It depends on the weights and the template alone, on any rank and in any run.

    Attributes:
        folder: Where each finished batch is kept, so that a stopped run does not write it again.
        provide: Returns the dense value of each of the model's weights.
    """

    model: PretrainedModel
    task: Task
    folder: Path
    provide: Callable[[Tensor], Tensor] = fetched
    seed: int = 0

    @paddle.no_grad()
    def samples(self, tokens: float) -> list[Sample]:
        """Return about `tokens` tokens, or nothing if the model cannot write. It is collective.

        More tokens give the same samples first. The replicas of a model each write a share of the batches.
        """
        if not can_write(self.task):
            return []
        opening, closing = self._around_question()
        length = max(LENGTH, 3 * len(opening + closing))
        maker = SampleMaker(self.task, min(length, longest_input(self.task.config)))
        offloaded = [self.model] if self.provide is fetched else []
        provide = self.provide
        # Each token needs every weight, which may have to come from another rank or from the host.
        if not offloaded and all(all_gather_objects(has_room_for(self.model.parameters()))):
            provide = functools.cache(provide)
        try:
            with (
                keep_on_device(offloaded),
                evaluating_with(self.model, provide),
                decoding_in_place(self.model),
                avoiding_slow_kernels(),
            ):
                rows = self._rows(maker, math.ceil(tokens / maker.length), opening, closing)
        except (TypeError, ValueError, AssertionError, MemoryError) as error:
            warn_once(f"The model cannot write its own text, so it will forget more: {summary(error)}")
            return []
        return list(map(maker.of_ids, rows))

    def _around_question(self) -> tuple[list[int], list[int]]:
        """Return the template's ids before a question, and those between it and its answer, or nothing."""
        try:
            one, other = (
                chat_ids(Chat([{"role": "user", "content": text}], ""), self.task.tokenizer, as_prompt=True)
                for text in "12"
            )
        except ASPError:
            # The model has no template, or one that takes no plain question.
            return [], []
        return one[: shared_length(one, other)], one[len(one) - shared_length(one[::-1], other[::-1]) :]

    def _rows(
        self, maker: SampleMaker, count: int, opening: list[int], closing: list[int]
    ) -> list[list[int]]:
        """Return the first `count` rows. Each replica reads or writes one batch in each round."""
        replica, replicas = ModelSplit.of(self.model).replica_and_count()
        rank, ranks = rank_and_count()
        total = sum_of_weights(self.model, self.provide)
        journal = Journal(self.folder, [total, opening, closing, self.seed, rank])
        rows: list[list[int]] = []
        with tqdm(
            desc="Writing the model's own text", total=count, unit=" samples", disable=rank
        ) as progress:
            while len(rows) < count:
                size = min(math.ceil((count - len(rows)) / replicas), _BATCH_SIZE)
                first = len(rows) + replica * size
                stage = journal.folder("text", first)
                written = stage_result(stage) if is_finished(stage) else []
                if any(all_gather_objects(len(written) < size)):
                    with fail_together():
                        written = self._write(maker, range(first, first + size), opening, closing)
                        record_stage(stage, written)
                for batch in all_gather_objects(written[:size])[:: ranks // replicas]:
                    rows += batch[: count - len(rows)]
                progress.update(len(rows) - progress.n)
        return rows

    def _write(
        self, maker: SampleMaker, numbers: range, opening: list[int], closing: list[int]
    ) -> list[list[int]]:
        """Sample the rows that have these `numbers`. Each has random numbers of its own.

        Prose starts with a random token. A chat starts with `opening`, and gets `closing` when the model ends
        its question, or has filled half of the row.
        """
        tokenizer = self.task.tokenizer
        length = maker.length
        vocabulary = min(len(tokenizer), self.task.config.vocab_size)
        draws = np.array([np.random.default_rng([self.seed, at]).random(length, "float32") for at in numbers])
        before, _ = maker.special_ids
        ids = np.full(draws.shape, _UNWRITTEN)
        ids[:, : len(before)] = before
        ids[:, len(before)] = draws[:, 0] * vocabulary
        is_chat = np.array(numbers) % _PROSE_EVERY > 0
        is_chat &= bool(opening) and len(opening + closing) < length // 2
        if is_chat.any():
            ids[is_chat] = opening + [_UNWRITTEN] * (length - len(opening))
        is_asking = is_chat.copy()

        split = ModelSplit.of(self.model)
        cache = None
        for at in range(1, length):
            logits, cache = self.model(
                paddle.to_tensor(ids[:, at - 1 : at]),
                position_ids=paddle.full([len(ids), 1], at - 1, "int64"),
                use_cache=True,
                past_key_values=cache,
                return_dict=False,
            )
            logits = split.of_logits(self.model, logits).gathered(logits, -1)
            logits = logits[:, 0, :vocabulary].astype("float32")
            temperatures = np.where(is_chat & ~is_asking, _ANSWER_TEMPERATURE, 1)
            drawn = _drawn(logits, temperatures, draws[:, at])
            if at == len(opening):
                likeliest = np.argsort(-to_host(logits))[:, :_FIRST_TOKENS]
                choices = (draws[:, at] * likeliest.shape[1]).astype(int)
                drawn[is_chat] = likeliest[is_chat, choices[is_chat]]
            is_free = ids[:, at] == _UNWRITTEN
            ids[is_free, at] = drawn[is_free]
            has_asked = is_asking & is_free & (np.isin(drawn, closing[:1]) | (at >= length // 2))
            ids[has_asked, at : at + len(closing)] = closing[: length - at]
            is_asking &= ~has_asked
        return ids.tolist()


def _drawn(logits: Tensor, temperatures: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return a token for each row: the one at which its cumulative probability reaches its draw."""
    with paddle.amp.auto_cast(False):
        scaled = logits / paddle.to_tensor(temperatures[:, None], "float32")
        totals = paddle.nn.functional.softmax(scaled).cumsum(-1)
        return to_host(paddle.searchsorted(totals, totals[:, -1:] * paddle.to_tensor(draws[:, None])))[:, 0]
