"""The parts of `run_finetune.py`: the flags of PaddleNLP's script of that name, the model and the data."""

import math
import shutil
from dataclasses import dataclass, make_dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import paddle
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import IntervalStrategy
from paddlenlp.transformers import PretrainedConfig
from paddlenlp.utils.log import logger

from ..config import flag
from ..data.samples import spread_rows
from ..data.split import hold_out
from ..errors import ASPError, parse_count, parse_number, tell_once
from ..files import open_text, user_path
from ..integrations.paddlenlp.run_folder import check_same_inputs, check_same_model, saved_run
from ..integrations.paddlenlp.run_pruning import prune_in_run
from ..integrations.paddlenlp.run_settings import flags_of
from ..integrations.paddlenlp.run_verdict import examples_in, keep_dense_results, results_on, runner_with
from ..lora.pruned_base import FOLDER as PRUNED_BASE
from ..metadata import model_metadata, settings_of
from ..models.config import load_config, longest_input
from ..models.pretrained import load_pretrained
from ..models.tokenizer import load_tokenizer
from ..parallel.split import mode_without_blocks
from ..pruning.calibration.batches import BATCH_TOKENS
from ..pruning.metadata_checks import note_unsaved
from ..pruning.names import FUSIONS
from ..pruning.prune import calibration_tokens
from ..pruning.sparse_model import SparseModel
from ..runtime.ranks import all_gather_objects
from ..storage.digest import digest_of_samples
from ..tasks.batches import first_tokens
from ..tasks.generate import Generate
from ..tasks.sample_maker import Sample, SampleMaker
from ..workflows.common import command_line
from .answers import collate_chats, encode_chats, find_parts, learn_to_stop
from .base_recovery import FOLDER as BASE_RECOVERY
from .base_recovery import OWN_SHARE, recover_base
from .default_teacher import choose_teacher
from .flags import DEFAULT_ONLY, reject_changes
from .language_model import LanguageModelArguments, apply_arguments, model_class
from .launch import model_to_evaluate

_HELD_OUT_EVERY = 20
_MOST_HELD_OUT = 1000
_NOT_SUPPORTED = """zero_padding greedy_zero_padding flash_mask lazy autoregressive eval_with_do_generation
    save_generation_output pissa lora_use_mixer use_mora use_quick_lora vera lokr prefix_tuning reft neftune
    benchmark"""
_Unsupported: Any = make_dataclass(
    "_Unsupported", [(name, bool, flag(False, DEFAULT_ONLY)) for name in _NOT_SUPPORTED.split()]
)


@dataclass
class TuningArguments(_Unsupported):
    """The model, the chats and the adapter, by the names of PaddleNLP's `run_finetune.py`.

    Args:
        model_name_or_path: The model to tune. Each field is a flag, and has its help beside its default.
        dataset_name_or_path: The chats to tune it on.
    """

    model_name_or_path: str = flag("", "A PaddleNLP or Hugging Face model: a folder or a hub name.")
    tokenizer_name_or_path: str | None = flag(None, "Default: the model's.")
    dataset_name_or_path: str = flag(
        "", "A file of chats, or a folder with train.json, dev.json and test.json."
    )
    encoding: str | None = flag(None, "The files' encoding, such as gb18030. Default: detected.")
    chat_template: str | None = flag(
        None, "A Jinja file, or PaddleNLP's chat_template.json. Default: the model's."
    )
    src_length: int = flag(1024, "The first prompt of a chat keeps this many tokens, from its end.")
    max_length: int = flag(2048, "The most tokens in a sample, or the model's limit if that is lower.")
    pad_to_max_length: bool = flag(False, "Give every batch that length.")
    pad_to_multiple_of: int = flag(1, "Otherwise, round each batch's length up to a multiple of this.")
    fuse_attention_qkv: bool | None = flag(None, "One weight for the query, key and value.")
    fuse_attention_ffn: bool | None = flag(None, "One weight for the MLP's gate and up projections.")
    continue_training: bool = flag(True, DEFAULT_ONLY)
    lora: bool = flag(False, "Train an adapter on the blocks' Linear layers, and not the model itself.")
    lora_path: str | None = flag(None, "Start from this adapter.")
    lora_rank: int = flag(8, "The adapter's rank.")
    rslora: bool = flag(False, "Scale the adapter by the root of its rank.")
    lora_plus_scale: float = flag(1.0, "How much faster the adapter's second factor learns.")
    base_recovery_steps: int = flag(
        120, "With LoRA, the steps in which the pruned base learns from the dense one."
    )

    def __post_init__(self) -> None:
        if self.lora_path or not self.lora:
            for name in ("lora_rank", "rslora", "lora_plus_scale"):
                if getattr(self, name) != getattr(TuningArguments, name):
                    raise ASPError(f"{name} is for a new adapter: give --lora true, and no lora_path.")
        for name in ("src_length", "max_length", "pad_to_multiple_of", "lora_rank"):
            parse_count(name, getattr(self, name))
        parse_number("base_recovery_steps", self.base_recovery_steps, least=0)
        self.lora |= bool(self.lora_path)
        reject_changes(self)


@dataclass
class InstructionArguments(LanguageModelArguments):
    """The training arguments of instruction tuning, which is sparse by default.

    Args:
        output_dir: The run's folder. The other fields are those of `ASPTrainingArguments`, and those below.
    """

    asp: bool = flag(True, "Train sparse.")
    tensor_parallel_output: bool = flag(False, "Leave the logits split over the tensor-parallel ranks.")
    enable_auto_parallel: bool = flag(False, DEFAULT_ONLY)


class ChatModel:
    """Loads a language model and tokenizes its chats, ready for a Trainer.

    Args:
        task: The model, the chats and the adapter.
        args: The training arguments. Under pipeline parallel, their batch size for evaluation is changed.
        checkpoint: The checkpoint that the run resumes, if any. It must be of the same model and chats.

    Attributes:
        model: The model, without an adapter.
        tokenizer: Its tokenizer, with the chat template.
        data: The samples of `train`, `dev` and `test`, as far as those are there.
        collate: The Trainer's `data_collator` for those samples.
        base: The folder or hub name that `model` came from.
        adapter: The folder of the adapter to start from, if any.
    """

    def __init__(self, task: TuningArguments, args: InstructionArguments, checkpoint: str | None) -> None:
        self._task = task
        self._args = args
        self._pruned_base = Path(args.output_dir, PRUNED_BASE)
        texts = find_parts(task.dataset_name_or_path, task.encoding)
        for part, is_needed in {"train": args.do_train, "test": args.do_predict}.items():
            if is_needed and part not in texts:
                raise ASPError(f"{task.dataset_name_or_path} has no {part}.json, which these flags need.")

        trained = None if args.do_train else model_to_evaluate(args)
        self._choose_folders(checkpoint, trained)
        config = load_config(self.base)
        config.update({name: getattr(task, name) for name in FUSIONS if getattr(task, name) is not None})
        length = min(task.max_length, longest_input(config))
        apply_arguments(config, args, length)
        check_same_model(checkpoint, config)
        self._load_model(config)

        self._generate = Generate(self.model, self.tokenizer)
        self._maker = SampleMaker(self._generate, length)
        self.data = {part: encode_chats(text, self._maker, task.src_length) for part, text in texts.items()}
        if "dev" not in self.data and (args.do_eval or args.evaluation_strategy != IntervalStrategy.NO):
            self._hold_out(checkpoint or trained)
        self.data = {part: self._in_whole_steps(samples) for part, samples in self.data.items()}
        has_pipeline = args.pipeline_parallel_degree > 1
        if has_pipeline:
            args.per_device_eval_batch_size = (
                args.per_device_train_batch_size * args.gradient_accumulation_steps
            )
        multiple = task.pad_to_multiple_of
        # The stages of a pipeline, and the ranks of sequence parallel, agree on one shape.
        if task.pad_to_max_length or has_pipeline or args.sequence_parallel:
            multiple = length
        self.collate = partial(collate_chats, multiple=multiple)
        if args.do_train:
            learn_to_stop(self.model, self.tokenizer, self.data["train"])
            digest = digest_of_samples(self.data["train"])
            check_same_inputs(args, checkpoint, task.model_name_or_path, digest, args.allow_changed_inputs)
            self._choose_teacher(checkpoint)

    def merge_command(self) -> str:
        """Say how to merge the trained adapter into its base.

        Returns:
            The `export` command, to paste into a shell.
        """
        output = self._args.output_dir
        words = ["--adapter", output, "--format", "hf", "--output_dir", f"{Path(output)}-merged"]
        if not self._args.asp:
            words.append("--allow_dense")
        base = self._pruned_base if self._prunes else self.base
        return command_line("export", base, *words)

    def prune_base(self) -> None:
        """Prune a dense `model` in place, and recover it if the run has a teacher. It is collective."""
        sparse = self._sparse
        settings = sparse.settings
        recovers = self._args.asp_teacher and not (self.adapter or settings.start_step or settings.retrains)
        if not (self._prunes and (settings.calibrated or recovers)):
            return
        if self.adapter:
            raise ASPError(
                "Pruning would not fit the adapter in lora_path. Merge it first, by `export --adapter`."
            )
        model = self.model
        mode = mode_without_blocks(model)
        if mode:
            logger.warning(f"Under {mode} parallel, the Trainer prunes the base, and nothing recovers it.")
            return
        dtype = model.config.dtype
        precision = partial(
            paddle.amp.auto_cast, dtype != "float32", level="O2", dtype=dtype.replace("float32", "float16")
        )
        with precision():
            examples = examples_in(self._generate, self.data.get("dev", self.data["train"]), self.collate)
            dense = runner_with(model, paddle.Tensor.detach)
            keep_dense_results(model, examples, results_on(self._generate, examples, dense))
        if settings.calibrated:
            chats = self._spread_chats(settings.calibration_samples, calibration_tokens(sparse))
            prune_in_run(sparse, self.tokenizer, self._args, lambda _: chats, precision)
        sparse.apply_masks()
        steps = self._task.base_recovery_steps
        if recovers and steps:
            tokens = (1 - OWN_SHARE) * steps * BATCH_TOKENS * self._args.dataset_world_size
            chats = self._spread_chats(None, tokens)
            recover_base(sparse, self.tokenizer, self.base, chats, self._args, steps)
        note_unsaved(model)

    def remove_work(self) -> None:
        """Delete the checkpoints of the base's recovery, which only a stopped run needs."""
        if self._args.local_process_index == 0:
            shutil.rmtree(Path(self._args.output_dir, BASE_RECOVERY), ignore_errors=True)

    def with_adapter(self) -> LoRAModel:
        """Add a new adapter to `model` in place, or the one in `adapter`.

        Returns:
            The model to train, in which only the adapter is trainable.
        """
        task = self._task
        if self.adapter:
            model = LoRAModel.from_pretrained(self.model, self.adapter)
        else:
            alpha = 4 if task.rslora else 2 * task.lora_rank
            settings = LoRAConfig(
                target_modules=[r".*_proj", r".*linear[12]"],
                r=task.lora_rank,
                lora_alpha=alpha,
                rslora=task.rslora,
                lora_plus_scale=task.lora_plus_scale,
                tensor_parallel_degree=self.model.config.tensor_parallel_degree,
                dtype=self.model.config.dtype,
            )
            model = LoRAModel(self.model, settings)
        model.mark_only_lora_as_trainable()
        return model

    def _choose_teacher(self, checkpoint: str | None) -> None:
        """Let the chats teach the new task, and the dense model keep what it knew, by its own text."""
        args = self._args
        task = self._task
        longest = max(self.data["train"], key=lambda sample: len(sample["input_ids"]))
        length = self.collate([longest])["input_ids"].size
        name = task.model_name_or_path
        choose_teacher(args, self.model, self.tokenizer, name, checkpoint, length, True, task.lora)
        if task.lora and args.asp_distill and self._prunes and self._sparse.settings.calibrated:
            # The Trainer gets a base that is pruned already, and so cannot copy the dense one.
            args.asp_teacher = args.asp_teacher or name

    def _spread_chats(self, count: int | None, tokens: float) -> list[Sample]:
        """Return `count` chats from all through the data, or else `tokens` tokens, without labels."""
        samples = self.data["train"]
        chosen = spread_rows(samples, count or len(samples))
        if not count:
            chosen = first_tokens(chosen, tokens)
        return [self._maker.of_ids(sample["input_ids"].tolist()) for sample in chosen]

    def _choose_folders(self, checkpoint: str | None, trained: str | None) -> None:
        """Set `base` and `adapter`. A run that only evaluates takes what an earlier run has `trained`."""
        task = self._task
        self.base = task.model_name_or_path
        self.adapter = task.lora_path
        if task.lora:
            self.adapter = trained or task.lora_path
            if (checkpoint or trained) and self._pruned_base.is_dir():
                self.base = str(self._pruned_base)
        elif trained:
            self.base = trained

    def _load_model(self, config: PretrainedConfig) -> None:
        """Load the model and its tokenizer, and find out whether this run has to prune it."""
        task = self._task
        args = self._args
        self.model, self.tokenizer = load_pretrained(self.base, model_class(args), config=config)
        flags = {name: value for name, value in flags_of(args).items() if value is not None}
        settings = settings_of(model_metadata(self.model), flags).with_method_for(trained=True)
        self._sparse = SparseModel(self.model, settings, checks=args.asp)
        self._prunes = bool(args.asp and args.do_train and self._sparse.dense_weights())
        if task.tokenizer_name_or_path:
            self.tokenizer = load_tokenizer(task.tokenizer_name_or_path)
        if self.tokenizer is None:
            raise ASPError(f"{self.base} has no tokenizer files.")
        if task.chat_template:
            path = user_path(task.chat_template)
            with open_text(path) as file:
                template = file.read()
            if path.suffix == ".json":
                # PaddleNLP takes its own format by the file's name.
                template = str(path)
            self.tokenizer.init_chat_template(template)

    def _hold_out(self, earlier_run: str | None) -> None:
        """Move some samples from `train` to `dev`. `earlier_run` is a folder that training has written."""
        samples = self.data.get("train", [])
        every = max(_HELD_OUT_EVERY, len(samples) // _MOST_HELD_OUT)
        train, dev = hold_out(samples, math.ceil(len(samples) / every))
        # Release d7ac3d3 held samples out by their position. Its runs have learned from all the others.
        by_position = [sample for at, sample in enumerate(samples) if at % every]
        saved = saved_run(earlier_run)
        is_by_position = saved and saved.inputs.get("data") == digest_of_samples(
            self._in_whole_steps(by_position)
        )
        if any(all_gather_objects(is_by_position)):
            train = by_position
            dev = samples[::every]
        if not dev:
            raise ASPError(
                f"{self._task.dataset_name_or_path} has no dev.json, and too few chats to hold some out."
            )
        self.data |= {"train": train, "dev": dev}
        tell_once(f"There is no dev.json, so {len(dev)} of the chats are held out to evaluate on.")

    def _in_whole_steps(self, samples: list[Sample]) -> list[Sample]:
        """Fill the last step with the first samples for a pipeline, which needs that even to evaluate."""
        if self._args.pipeline_parallel_degree <= 1:
            return samples
        return [*samples, *islice(cycle(samples), -len(samples) % self._args.samples_per_step)]
