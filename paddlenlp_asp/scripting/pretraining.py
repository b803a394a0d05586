"""The parts of `run_pretrain.py`: its flags, its model and data, and its Trainer's order and schedule."""

import math
from dataclasses import dataclass
from pathlib import Path

from paddle.io import BatchSampler, DataLoader
from paddle.optimizer.lr import LRScheduler
from paddlenlp import transformers
from paddlenlp.transformers import PretrainedConfig, PretrainedModel
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase
from paddlenlp.utils.batch_sampler import DistributedBatchSampler
from paddlenlp.utils.log import logger

from ..config import flag
from ..errors import ASPError
from ..files import Json
from ..integrations.paddlenlp.auto import ASPAutoTrainer, ASPAutoTrainingArguments
from ..models.config import load_config, new_model
from ..models.pretrained import load_pretrained
from ..models.tokenizer import copy_tokenizer, load_tokenizer
from .corpus import Corpus
from .flags import DEFAULT_ONLY, reject_changes
from .language_model import LanguageModelArguments, LanguageModelTrainer, apply_arguments, model_class
from .windows import Shuffled

SMALL_LLAMA = {
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


@dataclass
class ModelArguments:
    """The flags that name the model, or give the sizes of a new one."""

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

    def overrides(self) -> Json:
        """Return the settings of the model's config that the user has given."""
        own = ("model_name_or_path", "tokenizer_name_or_path", "continue_training")
        return {name: value for name, value in vars(self).items() if value is not None and name not in own}


@dataclass
class DataArguments:
    """The flags that name the corpus, and say how it is cut."""

    input_dir: str = flag(
        "", "Text, JSON Lines, CSV, Parquet or token ids: a file, a folder, or 'weight path ...'."
    )
    split: str = flag("949,50,1", "Shares of the corpus for training, validation and test.")
    max_seq_length: int = flag(1024, "Tokens in each sample.")
    data_cache: str | None = flag(None, "Where tokenized text is kept. Default: output_dir/data_cache.")
    encoding: str | None = flag(None, "The text files' encoding, such as gb18030. Default: detected.")
    data_impl: str = flag("mmap", DEFAULT_ONLY)
    share_folder: bool = flag(False, "Whether machines share data_cache. It is written safely either way.")
    skip_warmup: bool = flag(True, DEFAULT_ONLY)

    def __post_init__(self) -> None:
        reject_changes(self)


@dataclass
class PretrainingArguments(LanguageModelArguments):
    """The flags of the Trainer, with those of PaddleNLP's own pretraining script."""

    min_learning_rate: float = flag(1e-5, "Where a linear or cosine schedule ends.")
    decay_steps: int | None = flag(None, "When it gets there. Default: at the last step.")
    eval_iters: int = flag(100, "The most batches that an evaluation reads.")
    enable_linear_fused_grad_add: bool = flag(False, "It needs PaddleNLP's source, so it is turned off.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.max_evaluate_steps = self.eval_iters
        if self.enable_linear_fused_grad_add:
            logger.warning(
                "Turning enable_linear_fused_grad_add off: its layers are not in PaddleNLP's wheel."
            )
        if self.decay_steps and self.lr_scheduler_type.value not in ("linear", "cosine"):
            raise ASPError("decay_steps needs a linear or cosine lr_scheduler_type.")


@dataclass
class AutoPretrainingArguments(PretrainingArguments, ASPAutoTrainingArguments):
    """The same flags for semi-auto parallel."""


class PretrainingTrainer(LanguageModelTrainer):
    """A Trainer that reads its samples in order, and whose rate ends at `min_learning_rate`."""

    def get_train_dataloader(self, *args: object, **kwargs: object) -> DataLoader:
        data = self.train_dataset
        run = self.asp_active_run()
        if run and isinstance(data, Shuffled):
            # A resumed run keeps its checkpoint's recipe, which may take more steps than the flags say.
            steps = run.sparse.settings.steps_in_all(self.args.max_steps)
            data.samples = max(data.samples, steps * self.args.samples_per_step)
        return super().get_train_dataloader(*args, **kwargs)

    def _get_train_sampler(self) -> DistributedBatchSampler:
        # The data set shuffles itself. This sampler resumes without reading what it skips.
        return DistributedBatchSampler(
            self.train_dataset,
            batch_size=self.args.per_device_train_batch_size,
            num_replicas=self.args.dataset_world_size,
            rank=self.args.dataset_rank,
        )

    def create_scheduler(self, num_training_steps: int) -> LRScheduler:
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
    """The same Trainer for semi-auto parallel."""

    def _get_train_sampler(self) -> BatchSampler:
        # One batch holds a complete step, and AutoTrainer splits it.
        return BatchSampler(self.train_dataset, batch_size=self.args.samples_per_step)


def get_tokenizer(
    model_args: ModelArguments, corpus: Corpus, folder: Path, checkpoint: str | None
) -> PretrainedTokenizerBase | None:
    """Return the tokenizer that the flags name, or the checkpoint's, or one that is built in `folder`.

    A corpus of token ids needs none, so there the result may be None.
    """
    if model_args.tokenizer_name_or_path:
        return load_tokenizer(model_args.tokenizer_name_or_path)
    if not corpus.raw_texts:
        return None
    if model_args.model_name_or_path:
        return load_tokenizer(model_args.model_name_or_path)
    saved = copy_tokenizer(checkpoint, folder)
    if saved is not None:
        return saved
    return corpus.build_tokenizer(model_args.vocab_size or SMALL_LLAMA["vocab_size"], folder)


def get_config(
    model_args: ModelArguments,
    args: PretrainingArguments,
    tokenizer: PretrainedTokenizerBase | None,
    length: int,
) -> PretrainedConfig:
    """Return the config of the named model or of a small Llama, for samples of `length` tokens."""
    overrides = model_args.overrides()
    if model_args.model_name_or_path:
        config = load_config(model_args.model_name_or_path)
    elif model_args.continue_training:
        raise ASPError("continue_training needs model_name_or_path.")
    else:
        config = transformers.LlamaConfig(**SMALL_LLAMA | overrides, max_position_embeddings=length)
        if tokenizer is not None:
            for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
                setattr(config, name, getattr(tokenizer, name))
    if not model_args.continue_training and tokenizer is not None and len(tokenizer) > config.vocab_size:
        overrides["vocab_size"] = math.ceil(len(tokenizer) / 128) * 128
    config.update(overrides)
    apply_arguments(config, args, length)
    return config


def get_model(
    model_args: ModelArguments, args: PretrainingArguments, config: PretrainedConfig
) -> tuple[PretrainedModel, PretrainedTokenizerBase | None]:
    """Return the trained model and its tokenizer with `continue_training`, and otherwise a random model."""
    if model_args.continue_training and model_args.model_name_or_path:
        model, tokenizer = load_pretrained(model_args.model_name_or_path, model_class(args), config=config)
        if args.enable_auto_parallel and model.asp_new_weights and config.tie_word_embeddings:
            raise ASPError(
                "Semi-auto parallel cannot tie this model's head to its embedding: use another mode."
            )
        return model, tokenizer
    if args.asp_distill and not (args.asp_teacher or args.asp_start_step):
        raise ASPError(
            "asp_distill would learn from random weights: set continue_training, or give asp_teacher."
        )
    logger.info("Training from random weights. To start from a model's own, set continue_training.")
    return new_model(config, model_class(args)), None
