"""A model that turns a text into one vector, by the modules and the prompts of sentence-transformers."""

import numpy as np
import paddle
from paddle.nn.functional import cosine_similarity, normalize

from ..masks.arrays import to_host
from ..parallel.split import ModelSplit
from .base import Encode, Outputs, Task, Tokens, Values
from .divergence import relative_error
from .labels import RowError, number_in
from .metrics import EncodedExample, Metric
from .retrieval import neighbour_metrics, search_metrics
from .score import SCORE_HEADINGS


class Embed(Task):
    """Text embedding. An answer has a vector for each text. A model without modules is pooled by the mean."""

    measure = "squared_error"
    reads_sentences = True
    has_small_output = False
    label_headings = SCORE_HEADINGS
    needs_labels = False
    ranks_by_query = True
    change_tolerance = 10

    def inputs_for(self, row: tuple[str, ...]) -> list[tuple[str, ...]]:
        """Return each text after its prompt. A pair's query and passage are embedded one by one."""
        modules = self.modules
        prompts = modules.prompts_of_pair if len(row) == 2 else (modules.prompt,)
        texts = [prompt + text for prompt, text in zip(prompts, row, strict=True)]
        if modules.settings.get("do_lower_case"):
            return [(text.lower(),) for text in texts]
        return [(text,) for text in texts]

    def output(self, outputs: Outputs, tokens: Tokens) -> Outputs:
        states = outputs[0]
        return [self.modules.vectors(states.astype("float32"), tokens.ids, tokens.weights_of(states))]

    def distance(self, outputs: Outputs, wanted: Outputs, tokens: Tokens, split: ModelSplit) -> paddle.Tensor:
        """Return the mean of two errors: that of the vector, and that of each token's state.

        The states tell the student more than one vector does.
        Adding the states of the earlier blocks gains only about 2%.
        """
        of_vectors = relative_error(self.output(outputs, tokens)[0], self.output(wanted, tokens)[0])
        return (tokens.state_error(outputs[0], wanted[0]) + of_vectors.mean()) / 2

    def compare(self, dense: Outputs, pruned: Outputs, tokens: Tokens) -> Values:
        vectors = [self.output(outputs, tokens)[0] for outputs in (pruned, dense)]
        errors = to_host(relative_error(*vectors))
        if not self.modules.pooling:
            # The users of such a model may read any token's state.
            errors = np.full(len(errors), float(self.distance(pruned, dense, tokens, ModelSplit())))
        return {"squared_error": errors, "cosine": to_host(cosine_similarity(*vectors))}

    def example(self, texts: tuple[str, ...], label: str | None, encode: Encode) -> EncodedExample:
        if label is not None and len(texts) != 2:
            raise RowError("is no pair. An embedder is scored on pairs of a query and its passage.")
        return super().example(texts, label, encode)

    def read_label(self, label: str) -> float:
        """Return how relevant a passage is. A pair without a label belongs together."""
        return number_in(label or "1")

    def by_sample(self, outputs: Outputs, tokens: Tokens) -> list[np.ndarray]:
        vectors = self.output(outputs, tokens)[0]
        if self.modules.settings.get("similarity_fn_name") != "dot":
            vectors = normalize(vectors)
        return tokens.by_text(vectors)

    def answer(self, example: EncodedExample, found: list[np.ndarray]) -> np.ndarray:
        return np.stack(found)

    def metrics(
        self, examples: list[EncodedExample], dense: list[np.ndarray], own: list[np.ndarray]
    ) -> list[Metric]:
        if examples[0].label is None:
            return neighbour_metrics(examples, dense, own)
        return search_metrics(examples, own)

    def change(self, dense: np.ndarray, own: np.ndarray) -> float:
        from sklearn.metrics.pairwise import paired_cosine_distances

        return paired_cosine_distances(dense, own).max()

    def show(self, dense: np.ndarray, own: np.ndarray) -> tuple[str, str]:
        return "Its vector", f"A cosine of {1 - self.change(dense, own):.3f} to it"
