"""A model that turns a text into one vector, by the modules and the prompts of sentence-transformers."""

import json
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import paddle
from paddle import nn
from sklearn.metrics.pairwise import paired_cosine_distances

from ..errors import ASPError, parse_choice, warn_once
from ..files import parse_json_object
from ..masks.arrays import to_host
from ..models.extras import extras_of
from ..parallel.split import ModelSplit
from ..storage.weights import open_weights
from .base import Encode, Outputs, Task, Tokens, Values
from .divergence import relative_error
from .labels import RowError, number_in
from .metrics import Example, Metric
from .retrieval import neighbour_metrics, search_metrics
from .score import SCORE_HEADINGS

# Older folders have a switch for each mode, and join the modes in this order.
_SWITCHES = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}
_SWITCHES |= {"mean_sqrt_len_tokens": "mean_sqrt_len_tokens", "weightedmean_tokens": "weightedmean"}
_SWITCHES |= {"lasttoken": "lasttoken"}


class Embed(Task):
    """A model without such modules is taken for mean pooling."""

    measure = "squared_error"
    reads_sentences = True
    has_small_output = False
    label_headings = SCORE_HEADINGS
    needs_labels = False
    ranks_by_query = True

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, tokenizer)
        self._files = extras_of(model).files
        self._pooling: dict[str, Any] = {}
        self.after_pooling = nn.LayerList()
        self._knows_all_modules = True
        for module in json.loads(self._files.get("modules.json", "[]")):
            self._add_module(str(module.get("type")).rpartition(".")[2], str(module.get("path")))
        switched_on = [mode for name, mode in _SWITCHES.items() if self._pooling.get(f"pooling_mode_{name}")]
        modes = self._pooling.get("pooling_mode") or switched_on or "mean"
        self._modes = [
            parse_choice(_SWITCHES.values(), "pooling_mode", mode) for mode in np.atleast_1d(modes)
        ]
        settings = self._read("sentence_bert_config.json") | self._read("config_sentence_transformers.json")
        # Newer folders keep this limit with their tokenizer.
        of_tokenizer = getattr(tokenizer, "model_max_length", None) if self._pooling else None
        limit = settings.get("max_seq_length") or of_tokenizer
        self.default_length = min(limit or self.default_length, self.default_length)
        self._compares_by_cosine = settings.get("similarity_fn_name") != "dot"
        self._lowers_case = settings.get("do_lower_case")
        prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
        self._prompt = prompts.get(settings.get("default_prompt_name"), "")
        passages = [prompts[name] for name in ("document", "passage", "corpus") if name in prompts]
        # A folder may have an empty prompt `document` beside its real one for passages.
        self._prompts_of_pair = prompts.get("query", self._prompt), max(passages or [self._prompt], key=bool)

    @property
    def is_fully_described(self) -> bool:
        """Whether `output` is known to be the vector that the model's users get."""
        return bool(self._pooling) and self._knows_all_modules

    def inputs_for(self, row: tuple[str, ...]) -> list[tuple[str, ...]]:
        """A pair is a query and a passage, and each is embedded by itself."""
        prompts = self._prompts_of_pair if len(row) == 2 else (self._prompt,)
        texts = [prompt + text for prompt, text in zip(prompts, row, strict=True)]
        return [(text.lower() if self._lowers_case else text,) for text in texts]

    def output(self, outputs: Outputs, tokens: Tokens) -> Outputs:
        return [self.vectors(outputs[0].astype("float32"), tokens.ids, tokens.weights_of(outputs[0]))]

    def vectors(self, states: paddle.Tensor, ids: paddle.Tensor, real: paddle.Tensor) -> paddle.Tensor:
        """`real` is 1.0 for each token that is not padding. An export traces this into its graph."""
        for prompt in self._prompts_left_out:
            real = real * (1 - _in_prompt(ids, prompt))
        vectors = paddle.concat([_pooled(mode, states, real) for mode in self._modes], -1)
        for module in self.after_pooling:
            vectors = module(vectors)
        return vectors

    def distance(self, outputs: Outputs, wanted: Outputs, tokens: Tokens, split: ModelSplit) -> paddle.Tensor:
        """Half of the loss is on each token's state, which tells the student more than one vector does.

        Adding the states of the earlier blocks gains only about 2%.
        """
        of_vectors = relative_error(self.output(outputs, tokens)[0], self.output(wanted, tokens)[0])
        return (tokens.state_error(outputs[0], wanted[0]) + of_vectors.mean()) / 2

    def compare(self, dense: Outputs, pruned: Outputs, tokens: Tokens) -> Values:
        vectors = [self.output(outputs, tokens)[0] for outputs in (pruned, dense)]
        errors = to_host(relative_error(*vectors))
        if not self._pooling:
            # The users of such a model may read any token's state.
            errors = np.full(len(errors), float(self.distance(pruned, dense, tokens, ModelSplit())))
        return {"squared_error": errors, "cosine": to_host(nn.functional.cosine_similarity(*vectors))}

    def example(self, texts: tuple[str, ...], label: str | None, encode: Encode) -> Example:
        if label is not None and len(texts) != 2:
            raise RowError("is no pair. An embedder is scored on pairs of a query and its passage.")
        return super().example(texts, label, encode)

    def read_label(self, label: str) -> float:
        """A pair without a label belongs together."""
        return number_in(label or "1")

    def by_sample(self, outputs: Outputs, tokens: Tokens) -> list[np.ndarray]:
        vectors = self.output(outputs, tokens)[0]
        return tokens.by_text(nn.functional.normalize(vectors) if self._compares_by_cosine else vectors)

    def answer(self, example: Example, found: list[np.ndarray]) -> np.ndarray:
        return np.stack(found)

    def metrics(
        self, examples: list[Example], dense: list[np.ndarray], own: list[np.ndarray]
    ) -> list[Metric]:
        if examples[0].label is None:
            return neighbour_metrics(examples, dense, own)
        return search_metrics(examples, own)

    def change(self, dense: np.ndarray, own: np.ndarray) -> float:
        return float(paired_cosine_distances(dense, own).max())

    def show(self, dense: np.ndarray, own: np.ndarray) -> tuple[str, str]:
        return "Its vector", f"A cosine of {1 - self.change(dense, own):.3f} to it"

    @cached_property
    def _prompts_left_out(self) -> list[list[int]]:
        """The ids of each prompt, if the pooling does not count them."""
        if self._pooling.get("include_prompt", True) or self.tokenizer is None:
            return []
        prompts = filter(None, {self._prompt, *self._prompts_of_pair})
        encoded = [self.tokenizer.encode(prompt)["input_ids"] for prompt in prompts]
        return [ids[:-1] if ids[-1] in self.tokenizer.all_special_ids else ids for ids in encoded]

    def _read(self, name: str) -> dict[str, Any]:
        return parse_json_object(self._files.get(name, b"{}"), name)

    def _add_module(self, kind: str, folder: str) -> None:
        if kind == "Pooling":
            self._pooling = self._read(f"{folder}/config.json")
        elif kind == "Normalize":
            self.after_pooling.append(_Normalize())
        elif kind == "Dense" and self._pooling:
            self.after_pooling.append(self._dense(folder))
        elif kind not in ("Transformer", "Dropout"):
            self._knows_all_modules = False
            warn_once(f"The embedder's {kind} module is kept, but its output is judged without that module.")

    def _dense(self, folder: str) -> nn.Layer:
        settings = self._read(f"{folder}/config.json")
        name = settings.get("activation_function", "Tanh").rpartition(".")[2].replace("SiLU", "Silu")
        files = [
            Path(file) for file in self._files if file.startswith(f"{folder}/") and not file.endswith(".json")
        ]
        if not (files and hasattr(nn, name)):
            raise ASPError(
                f"The embedder's module {folder} lacks its weights, or has the unknown activation {name}."
            )
        with TemporaryDirectory() as scratch:
            (path := Path(scratch, files[0].name)).write_bytes(self._files[str(files[0])])
            weights = {
                key: paddle.to_tensor(np.float32(read()).T.copy())
                for key, read in open_weights(path).tensors.items()
            }
        return _Dense(weights, getattr(nn, name)(), bool(settings.get("use_residual")))


class _Dense(nn.Layer):
    def __init__(self, weights: dict[str, paddle.Tensor], activation: nn.Layer, has_residual: bool) -> None:
        super().__init__()
        self.activation, weight = activation, weights["linear.weight"]
        self.register_buffer("weight", weight)
        self.register_buffer("bias", weights.get("linear.bias", paddle.zeros(weight.shape[1:])))
        self.register_buffer(
            "residual", weights.get("residual.weight", paddle.eye(*weight.shape)) if has_residual else None
        )

    def forward(self, vectors: paddle.Tensor) -> paddle.Tensor:
        result = self.activation(vectors @ self.weight + self.bias)
        return result if self.residual is None else result + vectors @ self.residual


class _Normalize(nn.Layer):
    def forward(self, vectors: paddle.Tensor) -> paddle.Tensor:
        return nn.functional.normalize(vectors, axis=-1)


def _in_prompt(rows: paddle.Tensor, prompt: list[int]) -> paddle.Tensor:
    """Return 1.0 for the tokens of `prompt` in each row that starts with it."""
    places, matches = paddle.ones_like(rows).cumsum(1) - 1, 0
    # The prompt's last token may have merged with the text.
    for at, token in enumerate(prompt[:-1]):
        matches = matches + ((places == at) & (rows == token)).astype("float32")
    found = (matches + (places == len(prompt)).astype("float32")).sum(1, keepdim=True)
    return ((found >= len(prompt)) & (places < len(prompt))).astype("float32")


def _pooled(mode: str, states: paddle.Tensor, real: paddle.Tensor) -> paddle.Tensor:
    if mode == "max":
        return (states + (real.unsqueeze(-1) - 1) * 1e9).max(1)
    if mode in ("cls", "lasttoken"):
        seen = real.cumsum(1)
        real = real * (seen == (1 if mode == "cls" else seen[:, -1:])).astype("float32")
    elif mode == "weightedmean":
        real = real * paddle.ones_like(real).cumsum(1)
    count = real.sum(1, keepdim=True).clip(min=1)
    return (states * real.unsqueeze(-1)).sum(1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)
