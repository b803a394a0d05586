"""An encoder as a graph for Paddle Inference, with its batch size and length left open."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import paddle
from paddle import inference, nn
from paddle.static import InputSpec
from paddlenlp.transformers import PretrainedModel

from ..data.text import BUILT_IN, Text
from ..errors import ASPError, first_few, summary, warn_once
from ..masks.arrays import to_host
from ..models.config import is_backbone, is_encoder, longest_input, text_inputs
from ..models.origin import origin_of
from ..patches.graphs import fix_for_graph
from ..tasks.modules import Modules

_SHORT_PROBE, _LONGEST_PROBE = 24, 8192
_SPARE_BYTES = 1 << 20


class Graph(nn.Layer):
    """The model with the inputs and the outputs of its export."""

    def __init__(self, model: PretrainedModel, tokenizer: Any) -> None:
        super().__init__()
        self.model, self._tokenizer, self.input_names = model, tokenizer, text_inputs(model.config)
        self._kind, self._has_choices = type(model).__name__, "MultipleChoice" in type(model).__name__
        modules = Modules(model, tokenizer)
        self._pooling = modules if is_backbone(model) and modules.gives_vector else None
        if modules.unknown:
            warn_once(f"The graph does not compute {first_few(modules.unknown)} of sentence-transformers.")
        # Only the buffers of its own sublayers get into the graph.
        self.after_pooling = modules.after_pooling
        model.config.use_cache = model.config.return_dict = False
        if self._has_choices:
            model.num_choices = 1
        self.eval()
        self._own_names = self._names_of_own_outputs()
        pooled_name = "scores" if modules.is_reranker else "sentence_embedding"
        self.output_names = self._own_names + [pooled_name] * bool(self._pooling)

    def forward(self, inputs: list[paddle.Tensor]) -> list[paddle.Tensor]:
        given = {}
        for at, name in enumerate(self.input_names):
            # The model would take only its own number of choices.
            given[name] = inputs[at].flatten(0, 1).unsqueeze(1) if self._has_choices else inputs[at]
        outputs = self.model(**given)
        outputs = list(outputs[: len(self._own_names)]) if isinstance(outputs, (tuple, list)) else [outputs]
        if self._has_choices:
            outputs = [outputs[0].reshape(paddle.shape(inputs[0])[:2])]
        elif self._kind.endswith("Discriminator"):
            outputs = [outputs[0].reshape(paddle.shape(inputs[0]))]
        elif self._pooling:
            real = given["attention_mask"].astype("float32")
            outputs = [*outputs, self._pooling.vectors(outputs[0], given["input_ids"], real)]
        return outputs

    def axes_of(self, name: str) -> list[str]:
        """Return the names of the open sizes of an input or an output."""
        if self._has_choices:
            return ["batch", "choices", "sequence"]
        is_by_text = name in ("pooler_output", "sentence_embedding", "scores", "next_sentence_logits")
        return (
            ["batch"]
            if is_by_text or (name == "logits" and "Sequence" in self._kind)
            else ["batch", "sequence"]
        )

    @paddle.no_grad()
    def probes(self) -> list[tuple[dict[str, np.ndarray], list[np.ndarray]]]:
        """Return a padded batch and the model's longest input, each with the outputs that it must give."""
        longest = min(longest_input(self.model.config), _LONGEST_PROBE)
        short = min(_SHORT_PROBE, longest)
        return [self._probe([short, short // 2, short // 2 + 1]), self._probe([longest])]

    def _probe(self, lengths: list[int]) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
        config, shape = self.model.config, (len(lengths), lengths[0])
        ids, mask = (
            np.random.default_rng(0).integers(2, config.vocab_size, shape),
            np.arange(shape[1]) < np.c_[lengths],
        )
        if self._tokenizer is not None:
            # Real text, with its separators, gives the largest activations.
            text = " ".join(chunk.text for chunk in islice(Text(BUILT_IN).chunks(), 12))[: 8 * shape[1]]
            own = self._tokenizer.encode(text, max_length=shape[1], truncation=True)["input_ids"]
            ids[0, : len(own)] = np.minimum(own, config.vocab_size - 1)
        segments = (np.arange(shape[1]) > shape[1] // 2) & (getattr(config, "type_vocab_size", 0) > 1)
        given = {
            "input_ids": np.where(mask, ids, config.pad_token_id or 0),
            "attention_mask": mask,
            "token_type_ids": mask & segments,
        }
        feed = {name: given[name].astype("int64")[(None,) * self._has_choices] for name in self.input_names}
        return feed, list(map(to_host, self(list(map(paddle.to_tensor, feed.values())))))

    def _names_of_own_outputs(self) -> list[str]:
        if "QuestionAnswering" in self._kind:
            return ["start_logits", "end_logits"]
        if self.model.base_model is not self.model:
            return ["logits", "next_sentence_logits"][: 1 + self._kind.endswith("Pretraining")]
        # PaddleNLP gives a random pooler to a model that comes without one.
        origin = origin_of(self.model.config)
        has_pooler = getattr(self.model, "pooler", None) is not None and (not origin or origin.has_pooler)
        return ["last_hidden_state", "pooler_output"][: 1 + has_pooler]


def can_be_a_graph(model_class: Any, config: Any) -> bool:
    names = inspect.signature(model_class.forward).parameters.keys()
    takes_text = {"input_ids", "attention_mask"} <= names and "decoder_input_ids" not in names
    return is_encoder(config) and takes_text


@contextmanager
def naming_conversion_errors(model: PretrainedModel) -> Iterator[None]:
    try:
        yield
    except (ASPError, OSError, MemoryError):
        raise
    except Exception as error:  # a model's own code may raise anything on a graph's symbolic shapes
        # Paddle puts the model's own traceback before the cause.
        cause = summary(Exception(str(error).rpartition("<--- HERE")[2].rpartition("\n\n    ")[2]))
        raise ASPError(f"This {type(model).__name__} cannot become a graph: {cause}") from error


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """Paddle's writer hides a full disk behind other errors, so after any error this tries a write itself."""
    with TemporaryDirectory(dir=folder) as scratch:
        try:
            yield Path(scratch)
        except Exception:
            Path(scratch, "spare").write_bytes(bytes(_SPARE_BYTES))
            raise


def write_inference(graph: Graph, folder: Path, dtype: str) -> None:
    probes = graph.probes()
    with scratch_in(folder):
        write_graph(graph, folder, dtype)
        config = inference.Config(str(folder / "model.json"), str(folder / "model.pdiparams"))
        config.disable_glog_info()
        predictor = inference.create_predictor(config)
        for feed, expected in probes:
            found = predictor.run(list(map(paddle.to_tensor, feed.values())))
            check_outputs(list(map(to_host, found)), expected, dtype)


def check_outputs(found: list[np.ndarray], expected: list[np.ndarray], dtype: str) -> None:
    """Compare a graph's outputs with the model's, because none of the converters does."""
    tolerance = {"float32": 1e-3, "float16": 0.05}.get(dtype, 0.2)
    for own, wanted in zip(found, expected, strict=True):
        if not (gap := abs(own - wanted).max()) <= tolerance * max(abs(wanted).max(), 1):
            raise ASPError(f"The graph's output differs from the model's by {gap:.3g}, so it was not kept.")


def write_graph(graph: Graph, folder: Path, dtype: str) -> None:
    """Write the graph with weights in `dtype`. The predictor's precision_mode decides how it computes."""
    fix_for_graph(graph.model)
    inputs = [InputSpec([None] * len(graph.axes_of(name)), "int64", name) for name in graph.input_names]
    half = [layer for layer in graph.sublayers() if isinstance(layer, nn.Linear) and dtype != "float32"]
    for layer in half:
        layer.to(dtype=dtype)
        layer.forward = _widening(layer)
    paddle.jit.save(
        paddle.jit.to_static(graph, [inputs], full_graph=True, backend=None), str(folder / "model")
    )


def _widening(layer: nn.Layer) -> Any:
    def forward(x: Any) -> Any:
        bias = None if layer.bias is None else layer.bias.astype("float32")
        return nn.functional.linear(x, layer.weight.astype("float32"), bias)

    return forward
