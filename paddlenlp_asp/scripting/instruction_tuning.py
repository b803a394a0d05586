"""The parts of `run_finetune.py`: the flags of PaddleNLP's script of that name, the model and the data."""

import math
from dataclasses import dataclass, make_dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import paddle
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import IntervalStrategy

from ..config import PATTERN_SETTINGS, flag
from ..data.samples import spread_rows
from ..errors import ASPError, tell_once
from ..files import open_text, user_path
from ..integrations.paddlenlp.run_folder import check_same_inputs, check_same_model
from ..integrations.paddlenlp.run_verdict import examples_in, keep_dense_results, results_on, runner_with
from ..lora.pruned_base import FOLDER as PRUNED_BASE
from ..metadata import model_metadata, settings_of
from ..models.config import load_config, longest_input
from ..models.pretrained import load_pretrained
from ..models.tokenizer import load_tokenizer
from ..pruning.names import FUSIONS
from ..pruning.prune import calibration_tokens, prune_model
from ..pruning.sparse_model import SparseModel
from ..storage.digest import digest_of_arrays
from ..tasks.batches import first_tokens
from ..tasks.generate import Generate
from ..tasks.sample_maker import SampleMaker
from ..workflows.common import command_line
from .answers import encode_chats, find_parts, padded
from .flags import DEFAULT_ONLY, reject_changes
from .language_model import LanguageModelArguments, apply_arguments, model_class
from .launch import model_to_evaluate

_HELD_OUT_EVERY, _MOST_HELD_OUT = 20, 1000
_NOT_SUPPORTED = """zero_padding greedy_zero_padding flash_mask lazy autoregressive eval_with_do_generation
    save_generation_output pissa lora_use_mixer use_mora use_quick_lora vera lokr prefix_tuning reft neftune
    benchmark"""
_Unsupported: Any = make_dataclass(
    "_Unsupported", [(name, bool, flag(False, DEFAULT_ONLY)) for name in _NOT_SUPPORTED.split()]
)


@dataclass
class TuningArguments(_Unsupported):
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

    def __post_init__(self) -> None:
        of_new_adapter = (
            () if self.lora and not self.lora_path else ("lora_rank", "rslora", "lora_plus_scale")
        )
        if given := [
            name for name in of_new_adapter if getattr(self, name) != getattr(TuningArguments, name)
        ]:
            raise ASPError(f"{given[0]} is for a new adapter: give --lora true, and no lora_path.")
        if min(self.src_length, self.max_length, self.pad_to_multiple_of, self.lora_rank) < 1:
            raise ASPError("src_length, max_length, pad_to_multiple_of and lora_rank must be at least 1.")
        self.lora |= bool(self.lora_path)
        reject_changes(self)


@dataclass
class InstructionArguments(LanguageModelArguments):
    asp: bool = flag(True, "Train sparse.")
    tensor_parallel_output: bool = flag(False, "Leave the logits split over the tensor-parallel ranks.")
    enable_auto_parallel: bool = flag(False, DEFAULT_ONLY)


class ChatModel:
    """The `model` without an adapter, its `tokenizer`, the `data` of each part, and how to `collate` that."""

    def __init__(self, task: TuningArguments, args: InstructionArguments, checkpoint: str | None) -> None:
        self._task, self._args, texts = task, args, find_parts(task.dataset_name_or_path, task.encoding)
        for part, is_needed in {"train": args.do_train, "test": args.do_predict}.items():
            if is_needed and part not in texts:
                raise ASPError(f"{task.dataset_name_or_path} has no {part}.json, which these flags need.")
        trained = None if args.do_train else model_to_evaluate(args)
        self.adapter = (trained if task.lora else None) or task.lora_path
        self.base = task.model_name_or_path if task.lora else trained or task.model_name_or_path
        if task.lora and (checkpoint or trained) and Path(args.output_dir, PRUNED_BASE).is_dir():
            self.base = str(Path(args.output_dir, PRUNED_BASE))
        config = load_config(self.base)
        config.update({name: getattr(task, name) for name in FUSIONS if getattr(task, name) is not None})
        apply_arguments(config, args, length := min(task.max_length, longest_input(config)))
        check_same_model(checkpoint, config)
        self.model, self.tokenizer = load_pretrained(self.base, model_class(args), config=config)
        flags = {name: getattr(args, f"asp_{name}") for name in (*PATTERN_SETTINGS, "method")}
        settings = settings_of(
            model_metadata(self.model), {name: flags[name] for name in flags if flags[name] is not None}
        )
        self._sparse = SparseModel(self.model, settings.with_method_for(trained=True), checks=args.asp)
        self._prunes = bool(args.asp and args.do_train and self._sparse.dense_weights())
        self._choose_tokenizer()
        maker = SampleMaker(Generate(self.model, self.tokenizer), length)
        self.data = {part: encode_chats(text, maker, task.src_length) for part, text in texts.items()}
        if "dev" not in self.data and (args.do_eval or args.evaluation_strategy != IntervalStrategy.NO):
            self._hold_out()
        if args.pipeline_parallel_degree > 1:
            # A pipeline takes only whole steps, in evaluation too. The first samples fill the last one.
            args.per_device_eval_batch_size = (
                args.per_device_train_batch_size * args.gradient_accumulation_steps
            )
            for samples in self.data.values():
                samples += list(islice(cycle(samples), -len(samples) % args.samples_per_step))
        # The stages of a pipeline, and the ranks of sequence parallel, agree on one shape.
        has_one_length = task.pad_to_max_length or args.pipeline_parallel_degree > 1 or args.sequence_parallel
        self.collate = partial(padded, multiple=length if has_one_length else task.pad_to_multiple_of)
        if args.do_train:
            digest = digest_of_arrays(values for sample in self.data["train"] for values in sample.values())
            check_same_inputs(args, checkpoint, task.model_name_or_path, digest, args.allow_changed_inputs)

    def merge_command(self) -> str:
        output = self._args.output_dir
        base = Path(output, PRUNED_BASE) if self._prunes else self.base
        words = ["--adapter", output, "--format", "hf", "--output_dir", f"{Path(output)}-merged"]
        return command_line("export", base, *words, *([] if self._args.asp else ["--allow_dense"]))

    def prune_base(self) -> None:
        """Calibrate a dense model on training chats from all through the data. It is collective."""
        args, settings, samples = self._args, self._sparse.settings, self.data.get("train", [])
        if not (self._prunes and settings.calibrated):
            return
        if self.adapter:
            raise ASPError(
                "Pruning would not fit the adapter in lora_path. Merge it first, by `export --adapter`."
            )
        count = args.asp_calibration_samples
        chosen = first_tokens(
            spread_rows(samples, count or len(samples)),
            math.inf if count else calibration_tokens(self._sparse),
        )
        dtype = self.model.config.dtype
        with paddle.amp.auto_cast(dtype != "float32", level="O2", dtype=dtype.replace("float32", "float16")):
            task = Generate(self.model, self.tokenizer)
            examples = examples_in(task, self.data.get("dev", samples), self.collate)
            dense = runner_with(self.model, paddle.Tensor.detach)
            keep_dense_results(self.model, examples, results_on(task, examples, dense))
            batches = [{"input_ids": one["input_ids"][None]} for one in chosen]
            prune_model(
                self.model, calibration=batches, method=settings.method, **settings.pattern_settings()
            )

    def with_adapter(self) -> LoRAModel:
        task, config = self._task, self.model.config
        if self.adapter:
            model = LoRAModel.from_pretrained(self.model, self.adapter)
        else:
            settings = LoRAConfig(
                target_modules=[r".*_proj", r".*linear[12]"],
                r=task.lora_rank,
                lora_alpha=4 if task.rslora else 2 * task.lora_rank,
                rslora=task.rslora,
                lora_plus_scale=task.lora_plus_scale,
                tensor_parallel_degree=config.tensor_parallel_degree,
                dtype=config.dtype,
            )
            model = LoRAModel(self.model, settings)
        model.mark_only_lora_as_trainable()
        return model

    def _hold_out(self) -> None:
        samples = self.data.get("train", [])
        if len(samples) < 2:
            raise ASPError(
                f"{self._task.dataset_name_or_path} has no dev.json, and too few chats to hold some out."
            )
        every = max(_HELD_OUT_EVERY, len(samples) // _MOST_HELD_OUT)
        self.data |= {"dev": samples[::every], "train": [one for at, one in enumerate(samples) if at % every]}
        tell_once(
            f"There is no dev.json, so {len(self.data['dev'])} of the chats are held out to evaluate on."
        )

    def _choose_tokenizer(self) -> None:
        if self._task.tokenizer_name_or_path:
            self.tokenizer = load_tokenizer(self._task.tokenizer_name_or_path)
        if self.tokenizer is None:
            raise ASPError(f"{self.base} has no tokenizer files.")
        if template := self._task.chat_template:
            with open_text(path := user_path(template)) as file:
                self.tokenizer.init_chat_template(str(path) if path.suffix == ".json" else file.read())
