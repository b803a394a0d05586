"""An encoder as a static graph, with its batch size and length left open."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import paddle
from paddle import nn
from paddle.static import InputSpec
from paddlenlp.transformers import PretrainedConfig, PretrainedModel
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from ..data.text import BUILT_IN, Text
from ..errors import ASPError, first_few, warn_once
from ..masks.arrays import to_host
from ..models.config import input_names, is_backbone, is_encoder, longest_input, text_inputs
from ..models.origin import origin_of
from ..patches.graphs import fix_for_graph
from ..tasks.modules import Modules
from .onnx_runtime import Feed

Probe = tuple[Feed, list[np.ndarray]]
"""A batch, and the outputs that a graph must give for it."""

_SHORT_PROBE = 24
_LONGEST_PROBE = 8192
_TOLERANCES = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.2}
_SPARE_BYTES = 1 << 20
_ONE_FOR_EACH_TEXT = ("pooler_output", "sentence_embedding", "scores", "next_sentence_logits")


class Graph(nn.Layer):
    """The model with the inputs and the outputs of its export."""

    def __init__(self, model: PretrainedModel, tokenizer: PretrainedTokenizerBase | None) -> None:
        super().__init__()
        self.model = model
        self._tokenizer = tokenizer
        self._kind = type(model).__name__
        self._has_choices = "MultipleChoice" in self._kind
        model.config.use_cache = False
        model.config.return_dict = False
        if self._has_choices:
            model.num_choices = 1

        self.input_names = text_inputs(model.config)
        self.output_names = _own_outputs(model)
        self._own_count = len(self.output_names)
        modules = Modules(model, tokenizer)
        if modules.unknown:
            warn_once(f"The graph does not compute {first_few(modules.unknown)} of sentence-transformers.")
        self._pooling = None
        if is_backbone(model) and modules.gives_vector:
            self._pooling = modules
            pooled = "scores" if modules.is_reranker else "sentence_embedding"
            self.output_names.append(pooled)
        # Only the buffers of its own sublayers get into the graph.
        self.after_pooling = modules.after_pooling
        self.eval()

    def forward(self, inputs: list[paddle.Tensor]) -> list[paddle.Tensor]:
        """Return the outputs of `output_names` for the inputs of `input_names`."""
        named = {}
        for at, name in enumerate(self.input_names):
            named[name] = inputs[at]
            if self._has_choices:
                # The model would take only its own number of choices.
                named[name] = inputs[at].flatten(0, 1).unsqueeze(1)
        outputs = self.model(**named)
        if not isinstance(outputs, (tuple, list)):
            outputs = [outputs]
        outputs = list(outputs[: self._own_count])
        if self._has_choices or self._kind.endswith("Discriminator"):
            # One score for each choice, or for each token.
            outputs = [outputs[0].reshape(paddle.shape(inputs[0])[:2])]
        elif self._pooling:
            real = named["attention_mask"].astype("float32")
            outputs = [*outputs, self._pooling.vectors(outputs[0], named["input_ids"], real)]
        return outputs

    def axes_of(self, name: str) -> list[str]:
        """Return the names of the open sizes of an input or an output."""
        if self._has_choices:
            return ["batch", "choices", "sequence"]
        if name in _ONE_FOR_EACH_TEXT or (name == "logits" and "Sequence" in self._kind):
            return ["batch"]
        return ["batch", "sequence"]

    @paddle.no_grad()
    def probes(self) -> list[Probe]:
        """Return a padded batch and the model's longest input, each with the outputs that it must give."""
        longest = min(longest_input(self.model.config), _LONGEST_PROBE)
        short = min(_SHORT_PROBE, longest)
        feeds = [self._feed([short, short // 2, short // 2 + 1]), self._feed([longest])]
        return [(feed, run_in_paddle(self, feed)) for feed in feeds]

    def _feed(self, lengths: list[int]) -> Feed:
        """Make up a batch of texts with these lengths, of which the first is the longest."""
        config = self.model.config
        width = lengths[0]
        positions = np.arange(width)
        mask = positions < np.vstack(lengths)
        ids = np.random.default_rng(0).integers(2, config.vocab_size, mask.shape)
        if self._tokenizer is not None:
            # Real text, with its separators, gives the largest activations.
            text = " ".join(chunk.text for chunk in islice(Text(BUILT_IN).chunks(), 12))[: 8 * width]
            text_ids = self._tokenizer.encode(text, max_length=width, truncation=True)["input_ids"]
            ids[0, : len(text_ids)] = np.minimum(text_ids, config.vocab_size - 1)
        has_segments = getattr(config, "type_vocab_size", 0) > 1
        arrays = {
            "input_ids": np.where(mask, ids, config.pad_token_id or 0),
            "attention_mask": mask,
            "token_type_ids": mask & (positions > width // 2) & has_segments,
        }
        # For multiple choice, the texts are the choices of one question.
        rank = 3 if self._has_choices else 2
        return {name: np.array(arrays[name], "int64", ndmin=rank) for name in self.input_names}


def _own_outputs(model: PretrainedModel) -> list[str]:
    """Return the names of the outputs that the model itself gives."""
    kind = type(model).__name__
    if "QuestionAnswering" in kind:
        return ["start_logits", "end_logits"]
    if kind.endswith("Pretraining"):
        return ["logits", "next_sentence_logits"]
    if model.base_model is not model:
        return ["logits"]
    # PaddleNLP gives a random pooler to a model that comes without one.
    origin = origin_of(model.config)
    if getattr(model, "pooler", None) is None or (origin and not origin.get("has_pooler")):
        return ["last_hidden_state"]
    return ["last_hidden_state", "pooler_output"]


def can_be_a_graph(config: PretrainedConfig) -> bool:
    """Return whether the model is an encoder that needs only text."""
    names = input_names(config)
    takes_text = {"input_ids", "attention_mask"} <= names and "decoder_input_ids" not in names
    return is_encoder(config) and takes_text


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder in `folder`.

    Paddle's writer hides a full disk behind other errors, so after any error this tries a write itself.
    """
    with TemporaryDirectory(dir=folder) as scratch:
        try:
            yield Path(scratch)
        except Exception:
            Path(scratch, "spare").write_bytes(bytes(_SPARE_BYTES))
            raise


def run_in_paddle(run: Callable[[list[paddle.Tensor]], list[paddle.Tensor]], feed: Feed) -> list[np.ndarray]:
    """Call a `Graph` or a predictor on arrays, and return its outputs as arrays."""
    outputs = run([paddle.to_tensor(array) for array in feed.values()])
    return [to_host(output) for output in outputs]


def check_outputs(run: Callable[[Feed], list[np.ndarray]], probes: list[Probe], dtype: str) -> None:
    """Compare the outputs of an exported graph with the model's, because none of the converters does."""
    for feed, outputs in probes:
        for found, expected in zip(run(feed), outputs, strict=True):
            gap = abs(found - expected).max()
            if not gap <= _TOLERANCES[dtype] * max(abs(expected).max(), 1):
                raise ASPError(
                    f"The graph's output differs from the model's by {gap:.3g}, so it was not kept."
                )


def write_graph(graph: Graph, folder: Path) -> None:
    """Trace the graph, and write it as `model.json` and `model.pdiparams`."""
    fix_for_graph(graph.model)
    inputs = [InputSpec([None] * len(graph.axes_of(name)), "int64", name) for name in graph.input_names]
    static = paddle.jit.to_static(graph, [inputs], full_graph=True, backend=None)
    paddle.jit.save(static, str(folder / "model"))
