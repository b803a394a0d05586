"""What sentence-transformers puts around a model: its prompts, its pooling, and the modules after that."""

import json
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import paddle
from paddle import nn
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from ..errors import parse_choice
from ..files import Json, parse_json_object
from ..models.extras import extras_of
from ..storage.weights import open_weights

# Older folders have a switch for each mode, and join the modes in this order.
_SWITCHES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
# The settings that are computed here, or that change no ranking. Any other must be empty.
_KNOWN_SETTINGS = """__version__ activation_fn default_prompt_name do_lower_case keep_in_fp32_modules
    max_seq_length modality_config model_type module_output_name prompts similarity_fn_name transformer_task
    truncate_dim unpad_inputs""".split()  # noqa: SIM905


class Modules:
    """The modules and the prompts in a model's side files. A model without such files has none.

    Args:
        model: A model from `load_pretrained`.
        tokenizer: Its tokenizer, or None.
    """

    def __init__(self, model: nn.Layer, tokenizer: PretrainedTokenizerBase | None) -> None:
        self._files = extras_of(model).files
        self._tokenizer = tokenizer
        settings = self._read("sentence_bert_config.json") | self._read("config_sentence_transformers.json")
        self.settings = settings
        self.is_reranker = settings.get("model_type") == "CrossEncoder"
        self.pooling: Json = {}
        self.after_pooling = nn.LayerList()
        self.logit_score: Json = {}
        """For a decoder that is a reranker, the ids of the tokens whose logits give the score."""
        self.unknown: list[str] = []
        """The modules and settings that change the output, and are not computed here."""
        for module in json.loads(self._files.get("modules.json", "[]")):
            self._add_module(str(module.get("type")).rpartition(".")[2], str(module.get("path")))
        self.gives_vector = bool(self.pooling) and not self.unknown
        """Whether `vectors` runs all the modules that the model's users run."""
        modalities = settings.get("modality_config") or {}
        self.uses_template = self.is_reranker and "message" in modalities
        """Whether a pair goes through the chat template."""
        self.unknown += [f"the setting {name}" for name in self._unknown_settings(modalities)]

        self.max_length = settings.get("max_seq_length")
        """The most tokens that sentence-transformers gives the model, or None."""
        if not self.max_length and (settings or self.pooling):
            # Newer folders keep their limit with their tokenizer.
            self.max_length = getattr(tokenizer, "model_max_length", None)

        switched_on = [mode for name, mode in _SWITCHES.items() if self.pooling.get(f"pooling_mode_{name}")]
        modes = np.atleast_1d(self.pooling.get("pooling_mode") or switched_on or "mean")
        self._modes = [parse_choice(_SWITCHES.values(), "pooling_mode", mode) for mode in modes]

        prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
        self.prompt = prompts.get(settings.get("default_prompt_name"), "")
        """What stands before a single text."""
        passages = [prompts[name] for name in ("document", "passage", "corpus") if name in prompts]
        # A folder may have an empty prompt `document` beside its real one for passages.
        self.prompts_of_pair = prompts.get("query", self.prompt), max(passages or [self.prompt], key=bool)
        """What stands before a query, and before a passage."""

    def vectors(self, states: paddle.Tensor, ids: paddle.Tensor, real: paddle.Tensor) -> paddle.Tensor:
        """Pool `states`, by their mean if no module says how. An export traces this into its graph.

        `real` is 1.0 for each token that is not padding.
        """
        for prompt in self._prompts_left_out:
            real = real * (1 - _in_prompt(ids, prompt))
        vectors = paddle.concat([pooled(mode, states, real) for mode in self._modes], -1)
        for module in self.after_pooling:
            vectors = module(vectors)
        return vectors[:, : self.settings.get("truncate_dim")]

    def _add_module(self, kind: str, folder: str) -> None:
        settings = self._read(f"{folder}/config.json")
        reads_vector = self.pooling and settings.get("module_input_name") in (None, "sentence_embedding")
        if kind == "Pooling":
            self.pooling = settings
        elif kind == "LogitScore":
            self.logit_score = settings
        elif kind == "Normalize" and reads_vector:
            self.after_pooling.append(_Normalize())
        elif kind == "Dense" and reads_vector:
            self.after_pooling.append(self._dense(folder, settings))
        elif kind not in ("Transformer", "Dropout"):
            self.unknown.append(f"the module {kind}")

    def _unknown_settings(self, modalities: Json) -> list[str]:
        names = [name for name, value in self.settings.items() if value and name not in _KNOWN_SETTINGS]
        outputs = {entry.get("method_output_name") for entry in modalities.values()}
        if outputs - {"last_hidden_state", "logits"} or ("message" in modalities and not self.is_reranker):
            names.append("modality_config")
        similarities = [None, "cosine", "dot"]
        if self.after_pooling and isinstance(self.after_pooling[-1], _Normalize):
            # Between vectors of length 1, the Euclidean distance ranks as the cosine does.
            similarities.append("euclidean")
        if self.settings.get("similarity_fn_name") not in similarities:
            names.append("similarity_fn_name")
        return names

    @cached_property
    def _prompts_left_out(self) -> list[list[int]]:
        """The ids of each prompt, if the pooling does not count them."""
        if self.pooling.get("include_prompt", True) or self._tokenizer is None:
            return []
        left_out = []
        for prompt in {self.prompt, *self.prompts_of_pair} - {""}:
            ids = self._tokenizer.encode(prompt)["input_ids"]
            if ids[-1] in self._tokenizer.all_special_ids:
                ids.pop()
            left_out.append(ids)
        return left_out

    def _read(self, name: str) -> Json:
        return parse_json_object(self._files.get(name, b"{}"), name)

    def _dense(self, folder: str, settings: Json) -> nn.Layer:
        """Load the `Dense` module in `folder`, or note it as unknown."""
        name = settings.get("activation_function", "Tanh").rpartition(".")[2].replace("SiLU", "Silu")
        files = [file for file in self._files if file.startswith(f"{folder}/") and not file.endswith(".json")]
        if not (files and hasattr(nn, name)):
            self.unknown.append(f"the module {folder}, which lacks its weights or has the activation {name},")
            return nn.Identity()
        with TemporaryDirectory() as scratch:
            path = Path(scratch, Path(files[0]).name)
            path.write_bytes(self._files[files[0]])
            weights = {
                key: paddle.to_tensor(np.float32(read()).T.copy())
                for key, read in open_weights(path).tensors.items()
            }
        return _Dense(weights, getattr(nn, name)(), settings.get("use_residual", False))


class _Dense(nn.Layer):
    """A Linear layer and its activation. Its weights are buffers, so nothing trains or prunes them."""

    def __init__(self, weights: dict[str, paddle.Tensor], activation: nn.Layer, has_residual: bool) -> None:
        super().__init__()
        self.activation = activation
        weight = weights["linear.weight"]
        self.register_buffer("weight", weight)
        self.register_buffer("bias", weights.get("linear.bias", paddle.zeros(weight.shape[1:])))
        residual = None
        if has_residual:
            residual = weights.get("residual.weight", paddle.eye(*weight.shape))
        self.register_buffer("residual", residual)

    def forward(self, vectors: paddle.Tensor) -> paddle.Tensor:
        result = self.activation(vectors @ self.weight + self.bias)
        if self.residual is None:
            return result
        return result + vectors @ self.residual


class _Normalize(nn.Layer):
    """Scales each vector to a length of 1."""

    def forward(self, vectors: paddle.Tensor) -> paddle.Tensor:
        return nn.functional.normalize(vectors, axis=-1)


def _in_prompt(rows: paddle.Tensor, prompt: list[int]) -> paddle.Tensor:
    """Return 1.0 for the tokens of `prompt` in each row that starts with it."""
    places = paddle.ones_like(rows).cumsum(1) - 1
    matches = 0
    # The prompt's last token may have merged with the text.
    for at, token in enumerate(prompt[:-1]):
        matches = matches + ((places == at) & (rows == token)).astype("float32")
    found = (matches + (places == len(prompt)).astype("float32")).sum(1, keepdim=True)
    return ((found >= len(prompt)) & (places < len(prompt))).astype("float32")


def pooled(mode: str, states: paddle.Tensor, real: paddle.Tensor) -> paddle.Tensor:
    """Return one vector for each text, by a `pooling_mode` of sentence-transformers."""
    if mode == "max":
        return (states + (real.unsqueeze(-1) - 1) * 1e9).max(1)
    if mode in ("cls", "lasttoken"):
        seen = real.cumsum(1)
        wanted = 1 if mode == "cls" else seen[:, -1:]
        real = real * (seen == wanted).astype("float32")
    elif mode == "weightedmean":
        real = real * paddle.ones_like(real).cumsum(1)
    count = real.sum(1, keepdim=True).clip(min=1)
    if mode == "mean_sqrt_len_tokens":
        count = count.sqrt()
    return (states * real.unsqueeze(-1)).sum(1) / count
