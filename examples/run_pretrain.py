"""Pretrain a causal language model, from scratch or from a checkpoint, with N:M sparse weights.

python examples/run_pretrain.py llm_configs/quickstart.json --max_steps 200
"""

import math
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

# First, because it says what to install if Paddle is missing.
from paddlenlp_asp import scripting

# isort: split
from paddle.io import BatchSampler
from paddlenlp import transformers
from paddlenlp.data import default_data_collator
from paddlenlp.transformers.configuration_utils import LlmMetaConfig, llmmetaclass
from paddlenlp.utils.batch_sampler import DistributedBatchSampler
from paddlenlp.utils.log import logger

from paddlenlp_asp import (
    ASPAutoTrainer,
    ASPAutoTrainingArguments,
    ASPError,
    ASPTrainer,
    ASPTrainingArguments,
    load_pretrained,
)
from paddlenlp_asp.scripting import Corpus, flag

UNUSED = "Accepted so that PaddleNLP's configs run; it changes nothing here."
SMALL_LLAMA = {
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


@dataclass
class ModelArguments:
    model_name_or_path: str | None = flag(
        None, "A folder or hub name. Without it, a Llama of the sizes below."
    )
    tokenizer_name_or_path: str | None = flag(
        None, "Default: the model's, or else one built from the corpus."
    )
    continue_training: bool = flag(False, "Start from the model's weights, and not only from its config.")
    # From here on, each that is given overrides the model's config.
    vocab_size: int | None = flag(None, "Size of the embedding, and of a tokenizer built from the corpus.")
    hidden_size: int | None = flag(None, "Width of the model.")
    intermediate_size: int | None = flag(None, "Width of the MLP.")
    num_hidden_layers: int | None = flag(None, "Number of blocks.")
    num_attention_heads: int | None = flag(None, "Number of query heads.")
    num_key_value_heads: int | None = flag(None, "Number of key and value heads.")
    fuse_attention_qkv: bool | None = flag(None, "One weight for the query, key and value.")
    fuse_attention_ffn: bool | None = flag(None, "One weight for the MLP's gate and up projections.")
    use_fast_layer_norm: bool | None = flag(None, "GPT only.")
    hidden_dropout_prob: float | None = flag(None, "GPT only.")
    attention_probs_dropout_prob: float | None = flag(None, "GPT only.")

    def overrides(self) -> dict[str, Any]:
        own = ("model_name_or_path", "tokenizer_name_or_path", "continue_training")
        return {name: value for name, value in vars(self).items() if value is not None and name not in own}


@dataclass
class DataArguments:
    input_dir: str = flag(
        "", "Text, JSON Lines, CSV, Parquet or token ids: a file, a folder, or 'weight path ...'."
    )
    split: str = flag("949,50,1", "Shares of the corpus for training, validation and test.")
    max_seq_length: int = flag(1024, "Tokens in each sample.")
    data_cache: str | None = flag(None, "Where tokenized text is kept. Default: output_dir/data_cache.")
    encoding: str | None = flag(None, "The text files' encoding, such as gb18030. Default: detected.")
    data_impl: str = flag("mmap", UNUSED)
    share_folder: bool = flag(False, UNUSED)
    skip_warmup: bool = flag(True, UNUSED)


@dataclass
@llmmetaclass  # adds use_flash_attention, recompute_granularity and PaddleNLP's other model switches
class PretrainingArguments(ASPTrainingArguments):
    min_learning_rate: float = flag(1e-5, "Where a linear or cosine schedule ends.")
    decay_steps: int | None = flag(None, "When it gets there. Default: at the last step.")
    eval_iters: int = flag(100, "The most batches that an evaluation reads.")
    allow_changed_inputs: bool = flag(
        False, "Resume even if the base model or the data is not the run's own."
    )
    unified_checkpoint: bool = flag(True, "Save checkpoints that resume under any parallel layout.")
    verbose: bool = flag(False, "Also show PaddleNLP's own notes, such as each file that it saves.")
    disable_tqdm: bool = flag(not sys.stderr.isatty(), "Hide the progress bars, as when writing to a file.")
    enable_linear_fused_grad_add: bool = flag(False, UNUSED)
    autotuner_benchmark: bool = flag(False, UNUSED)


@dataclass
class AutoPretrainingArguments(PretrainingArguments, ASPAutoTrainingArguments):
    pass


class PretrainingTrainer(ASPTrainer):
    def _get_train_sampler(self) -> DistributedBatchSampler:
        # The data set shuffles itself. This sampler resumes without reading what it skips.
        return DistributedBatchSampler(
            self.train_dataset,
            batch_size=self.args.per_device_train_batch_size,
            num_replicas=self.args.dataset_world_size,
            rank=self.args.dataset_rank,
        )

    def create_scheduler(self, num_training_steps: int) -> Any:
        args = self.args
        schedule = {
            "linear": transformers.LinearAnnealingWithWarmupDecay,
            "cosine": transformers.CosineAnnealingWithWarmupDecay,
        }.get(args.lr_scheduler_type.value)
        if schedule is None:
            return super().create_scheduler(num_training_steps)
        warmup = args.warmup_steps or int(args.warmup_ratio * num_training_steps)
        end = max(args.decay_steps or num_training_steps, warmup + 1)
        self.lr_scheduler = schedule(
            args.learning_rate, min(args.min_learning_rate, args.learning_rate), warmup, end
        )
        return self.lr_scheduler


class AutoPretrainingTrainer(PretrainingTrainer, ASPAutoTrainer):
    def _get_train_sampler(self) -> BatchSampler:
        # One batch holds a complete step, and AutoTrainer splits it.
        return BatchSampler(self.train_dataset, batch_size=global_batch_size(self.args))


def global_batch_size(args: PretrainingArguments) -> int:
    return args.per_device_train_batch_size * args.gradient_accumulation_steps * args.dataset_world_size


def get_tokenizer(model_args: ModelArguments, corpus: Corpus, folder: Path, checkpoint: str | None) -> Any:
    if name := model_args.tokenizer_name_or_path or (corpus.raw_texts and model_args.model_name_or_path):
        return scripting.load_tokenizer(name)
    if not corpus.raw_texts:
        return None
    if (saved := scripting.copy_tokenizer(checkpoint, folder)) is not None:
        return saved
    return corpus.build_tokenizer(model_args.vocab_size or SMALL_LLAMA["vocab_size"], folder)


def get_config(model_args: ModelArguments, args: PretrainingArguments, tokenizer: Any, length: int) -> Any:
    overrides = model_args.overrides()
    if model_args.model_name_or_path:
        config = scripting.load_config(model_args.model_name_or_path)
    elif model_args.continue_training:
        raise ASPError("continue_training needs model_name_or_path.")
    else:
        sizes = SMALL_LLAMA | {name: overrides[name] for name in SMALL_LLAMA if name in overrides}
        config = transformers.LlamaConfig(**sizes, max_position_embeddings=length)
        for name in ("bos_token_id", "eos_token_id", "pad_token_id") if tokenizer is not None else ():
            setattr(config, name, getattr(tokenizer, name))
    if not model_args.continue_training and tokenizer is not None and len(tokenizer) > config.vocab_size:
        overrides["vocab_size"] = math.ceil(len(tokenizer) / 128) * 128
    # ChatGLM and Yuan have no such limit in their configs.
    if length > (most := getattr(config, "max_position_embeddings", length)):
        raise ASPError(f"max_seq_length is {length}, but the model takes {most} at most.")
    config.update(overrides | {"seq_length": length, "use_cache": False, "dtype": "float32"})
    if args.fp16_opt_level == "O2" and (args.fp16 or args.bf16):
        config.dtype = "float16" if args.fp16 else "bfloat16"
    LlmMetaConfig.set_llm_config(config, args)
    check_sizes(config, args.tensor_parallel_degree)
    return config


def check_sizes(config: Any, degree: int) -> None:
    heads = config.num_attention_heads
    shared = getattr(config, "num_key_value_heads", heads)
    # Rotary embeddings turn pairs of channels.
    if min(heads, config.hidden_size) < 1 or config.hidden_size % (2 * heads):
        raise ASPError(
            f"hidden_size {config.hidden_size} is not a multiple of twice num_attention_heads {heads}."
        )
    if shared < 1 or heads % shared:
        raise ASPError(f"num_attention_heads {heads} is not a multiple of num_key_value_heads {shared}.")
    for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size", "vocab_size"):
        if degree > 1 and (size := getattr(config, name, degree)) % degree:
            raise ASPError(f"{name} {size} is not a multiple of tensor_parallel_degree {degree}.")


def get_model(model_args: ModelArguments, args: PretrainingArguments, config: Any) -> tuple[Any, Any]:
    pipeline = args.pipeline_parallel_degree > 1
    auto_class = transformers.AutoModelForCausalLMPipe if pipeline else transformers.AutoModelForCausalLM
    if args.enable_auto_parallel:
        auto_class = transformers.LlamaForCausalLM3DAuto
    if model_args.continue_training and model_args.model_name_or_path:
        return load_pretrained(model_args.model_name_or_path, auto_class, config=config)
    logger.info("Training from random weights. To start from a model's own, set continue_training.")
    return scripting.new_model(config, auto_class), None


def evaluate(trainer: ASPTrainer, windows: Any, prefix: str) -> dict[str, float]:
    metrics = trainer.evaluate(windows, metric_key_prefix=prefix)
    perplexity = math.exp(min(metrics[f"{prefix}_loss"], 700))
    print(f"{'Validation' if prefix == 'eval' else 'Test'} perplexity: {perplexity:.2f}")
    return metrics | {f"{prefix}_perplexity": perplexity}


def main() -> None:
    scripting.check_command_line(__file__, required=["input_dir"])
    auto = scripting.is_set("enable_auto_parallel")
    model_args, data_args, args = scripting.parse_arguments(
        ModelArguments,
        DataArguments,
        AutoPretrainingArguments if auto else PretrainingArguments,
        about=__doc__,
    )
    if not (args.do_train or args.do_eval or args.do_predict):
        args.do_train = args.do_eval = True
    if args.metric_for_best_model not in (None, "loss", "eval_loss"):
        # PaddleNLP's config for ChatGLM2 asks for accuracy.
        logger.warning(f"Pretraining measures no {args.metric_for_best_model}: the lowest loss is the best.")
        args.metric_for_best_model, args.greater_is_better = "loss", False
    if args.asp_distill and not (args.asp_teacher or args.asp_start_step or model_args.continue_training):
        raise ASPError(
            "asp_distill would learn from random weights: set continue_training, or give asp_teacher."
        )
    scripting.set_up(args)
    with scripting.claim_output_dir(args) if args.do_train else nullcontext():
        run(model_args, data_args, args)


def run(model_args: ModelArguments, data_args: DataArguments, args: PretrainingArguments) -> None:
    auto = args.enable_auto_parallel
    checkpoint = scripting.checkpoint_to_resume(args) if args.do_train else None
    if not args.do_train and (trained := scripting.model_to_evaluate(args)):
        model_args = ModelArguments(trained, model_args.tokenizer_name_or_path, continue_training=True)
    if Path(args.output_dir).resolve().is_relative_to(Path(data_args.input_dir).resolve()):
        raise ASPError("output_dir is inside input_dir, so its files would be read as corpus.")

    corpus = Corpus(data_args.input_dir, data_args.encoding)
    cache = Path(data_args.data_cache or Path(args.output_dir, "data_cache"))
    length = data_args.max_seq_length
    with args.main_process_first(desc="tokenizing"):
        tokenizer = get_tokenizer(model_args, corpus, cache / f"tokenizer-{args.process_index}", checkpoint)
        config = get_config(model_args, args, tokenizer, length)
        scripting.check_same_model(checkpoint, config)
        train, validation, test = corpus.split(data_args.split, length, tokenizer, config.vocab_size, cache)
    for wanted, part, name in [
        (args.do_train, train, "do_train"),
        (args.do_eval, validation, "do_eval"),
        (args.do_predict, test, "do_predict"),
    ]:
        if wanted and not len(part):
            raise ASPError(f"split {data_args.split} leaves no data for {name}.")
    if args.do_train:
        base = model_args.model_name_or_path if model_args.continue_training else None
        scripting.check_same_inputs(args, checkpoint, base, corpus, args.allow_changed_inputs)
    model, models_tokenizer = get_model(model_args, args, config)

    batch = global_batch_size(args)
    if args.max_steps <= 0:
        args.max_steps = max(int(args.num_train_epochs * len(train) / batch), 1)
    args.max_evaluate_steps = args.eval_iters
    trainer = (AutoPretrainingTrainer if auto else PretrainingTrainer)(
        model=model,
        criterion=transformers.LlamaPretrainingCriterion3DAuto(config) if auto else None,
        args=args,
        # Paddle's loader crashes on tensors that are made in a worker.
        data_collator=partial(default_data_collator, return_tensors="np"),
        train_dataset=train.shuffled(args.asp_max_steps * batch, args.seed),
        eval_dataset=validation,
        tokenizer=models_tokenizer if tokenizer is None else tokenizer,
    )
    if args.do_train:
        trainer.save_metrics("train", trainer.train(resume_from_checkpoint=checkpoint).metrics)
        trainer.save_model()
    metrics = evaluate(trainer, validation, "eval") if len(validation) else {}
    if args.do_predict:
        metrics |= evaluate(trainer, test, "test")
    trainer.save_metrics("eval", metrics | scripting.report_sparsity(trainer))


if __name__ == "__main__":
    with scripting.short_errors():
        main()
