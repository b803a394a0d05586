"""What the scripts for language models share: their flags, their schedule and their scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, nn
from paddlenlp import transformers
from paddlenlp.trainer import TrainerCallback
from paddlenlp.trainer.trainer_utils import EvalPrediction
from paddlenlp.transformers import PretrainedConfig, PretrainedModel
from paddlenlp.transformers.configuration_utils import LlmMetaConfig, llmmetaclass

from ..config import flag
from ..errors import ASPError, parse_choice
from ..files import Json
from ..integrations.paddlenlp.trainer import ASPTrainer
from ..metadata import config_of, config_owner
from ..parallel.split import ModelSplit, mode_without_blocks
from ..runtime.layers import hooked
from ..runtime.outputs import IGNORED_LABEL, main_output
from ..tasks.generate import perplexity_of
from ..training.distillation import Loss, lm_head_of
from .flags import DEFAULT_ONLY, ScriptArguments


@dataclass
@llmmetaclass  # adds use_flash_attention, recompute_granularity and PaddleNLP's other model switches
class LanguageModelArguments(ScriptArguments):
    """The flags of both scripts for language models. With no `do_*` flag, a run trains and evaluates."""

    unified_checkpoint: bool = flag(True, "Save checkpoints that resume under any parallel layout.")
    asp_distill: bool = flag(None, "Learn from the dense model. Default: if it is trained, and a copy fits.")
    autotuner_benchmark: bool = flag(False, DEFAULT_ONLY)

    def __post_init__(self) -> None:
        has_no_task = not (self.do_train or self.do_eval or self.do_predict)
        super().__post_init__()
        if has_no_task:
            self.do_train: bool = True
            self.do_eval: bool = True
        metric = (self.metric_for_best_model or "loss").removeprefix("eval_")
        parse_choice(["loss", "accuracy"], "metric_for_best_model", metric)
        self.measures_accuracy = metric == "accuracy"
        if self.measures_accuracy and (self.pipeline_parallel_degree > 1 or self.enable_auto_parallel):
            raise ASPError(
                "Pipeline and semi-auto parallel give no logits: set metric_for_best_model to loss."
            )

    @property
    def samples_per_step(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * self.dataset_world_size


class LanguageModelTrainer(ASPTrainer):
    """An `ASPTrainer` that gives perplexities, and can choose its best model by next-token accuracy.

    Args:
        args: The run's arguments.
        callbacks: Callbacks besides those that `args` asks for.
        settings: The other arguments of a Trainer.
    """

    def __init__(
        self, *, args: LanguageModelArguments, callbacks: Sequence[TrainerCallback] = (), **settings: Any
    ) -> None:
        if args.measures_accuracy:
            settings |= {"compute_metrics": _accuracy, "preprocess_logits_for_metrics": self._likeliest}
        super().__init__(args=args, callbacks=[*callbacks, *args.callbacks()], **settings)

    def compute_loss(self, model: nn.Layer, inputs: Any, return_outputs: bool = False) -> Loss:  # type: ignore[override]
        """Return the loss, for which no logits are made at the padding or in a prompt."""
        head = lm_head_of(self.model)
        teacher = self.asp_run and self.asp_run.teacher
        needs_all = return_outputs or (teacher and teacher.teaches_on_data)
        if needs_all or not head or mode_without_blocks(config_owner(self.model)):
            return super().compute_loss(model, inputs, return_outputs)
        is_scored = inputs["labels"] != IGNORED_LABEL
        if is_scored.all() or not is_scored.any():
            return super().compute_loss(model, inputs)

        def take_scored(_: nn.Layer, args: tuple[Tensor, ...], kwargs: Json) -> tuple[object, Json]:
            return (args[0][is_scored].unsqueeze(0), *args[1:]), kwargs

        with hooked([head], take_scored, before=True):
            return super().compute_loss(model, inputs | {"labels": inputs["labels"][is_scored].unsqueeze(0)})

    def perplexity(self, data: paddle.io.Dataset, prefix: str) -> dict[str, float]:
        """Evaluate, print the perplexity, and return all metrics."""
        metrics = self.evaluate(data, metric_key_prefix=prefix)
        perplexity = perplexity_of(metrics[f"{prefix}_loss"])
        part = "Validation" if prefix == "eval" else "Test"
        print(f"{part} perplexity: {perplexity:.2f}")
        return metrics | {f"{prefix}_perplexity": perplexity}

    def _likeliest(self, output: object, _labels: paddle.Tensor) -> paddle.Tensor:
        """Return the likeliest token at each position, so that an evaluation does not keep all logits."""
        logits: paddle.Tensor = main_output(output)
        # Under tensor parallel, a rank may hold a part of the vocabulary.
        split_axis = -1 if logits.shape[-1] < config_of(self.model).vocab_size else None
        return ModelSplit.of(self.model).gathered(logits, split_axis).argmax(-1)


def _accuracy(prediction: EvalPrediction) -> dict[str, float]:
    labels = prediction.label_ids
    return {"accuracy": float((prediction.predictions == labels)[labels != IGNORED_LABEL].mean())}


def apply_arguments(config: PretrainedConfig, args: LanguageModelArguments, length: int) -> None:
    """Give a model's config the run's length, type and parallel layout, and check that they fit."""
    # ChatGLM and Yuan have no such limit in their configs.
    most = getattr(config, "max_position_embeddings", length)
    if length > most:
        raise ASPError(f"The run's sequences have {length} tokens, but the model takes {most} at most.")
    config.update({"seq_length": length, "use_cache": False, "dtype": "float32"})
    if args.fp16_opt_level == "O2" and (args.fp16 or args.bf16):
        config.dtype = "float16" if args.fp16 else "bfloat16"
    LlmMetaConfig.set_llm_config(config, args)
    _check_sizes(config, args.tensor_parallel_degree)


def model_class(args: LanguageModelArguments) -> type[PretrainedModel]:
    """Return PaddleNLP's class of causal models for the run's parallel layout."""
    if args.enable_auto_parallel:
        return transformers.LlamaForCausalLM3DAuto
    if args.pipeline_parallel_degree > 1:
        return transformers.AutoModelForCausalLMPipe
    return transformers.AutoModelForCausalLM


def _check_sizes(config: PretrainedConfig, degree: int) -> None:
    heads = config.num_attention_heads
    shared = getattr(config, "num_key_value_heads", heads)
    # Rotary embeddings turn pairs of channels.
    if min(heads, config.hidden_size) < 1 or (
        not hasattr(config, "head_dim") and config.hidden_size % (2 * heads)
    ):
        raise ASPError(
            f"hidden_size {config.hidden_size} is not a multiple of twice num_attention_heads {heads}."
        )
    if shared < 1 or heads % shared:
        raise ASPError(f"num_attention_heads {heads} is not a multiple of num_key_value_heads {shared}.")
    for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size", "vocab_size"):
        size = getattr(config, name, degree)
        if degree > 1 and size % degree:
            raise ASPError(f"{name} {size} is not a multiple of tensor_parallel_degree {degree}.")
