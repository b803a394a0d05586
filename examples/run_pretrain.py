"""Pretrain a causal language model, from scratch or from a checkpoint, with N:M sparse weights.

python examples/run_pretrain.py llm_configs/quickstart.json --max_steps 200
"""

from functools import partial
from pathlib import Path

# First, because it says what to install if Paddle is missing.
from paddlenlp_asp import scripting

# isort: split
from paddlenlp.data import default_data_collator
from paddlenlp.transformers import LlamaPretrainingCriterion3DAuto

from paddlenlp_asp import ASPError
from paddlenlp_asp.scripting.default_teacher import choose_teacher
from paddlenlp_asp.scripting.pretraining import (
    AutoPretrainingArguments,
    AutoPretrainingTrainer,
    DataArguments,
    ModelArguments,
    PretrainingArguments,
    PretrainingTrainer,
    get_config,
    get_model,
    get_tokenizer,
)


def main() -> None:
    scripting.check_command_line(__file__, required=["input_dir"])
    flags = AutoPretrainingArguments if scripting.is_set("enable_auto_parallel") else PretrainingArguments
    model_args, data_args, args = scripting.parse_arguments(
        ModelArguments, DataArguments, flags, about=__doc__
    )
    with scripting.running(args) as checkpoint:
        run(model_args, data_args, args, checkpoint)


def run(
    model_args: ModelArguments, data_args: DataArguments, args: PretrainingArguments, checkpoint: str | None
) -> None:
    if not args.do_train and (trained := scripting.model_to_evaluate(args)):
        model_args = ModelArguments(trained, model_args.tokenizer_name_or_path, continue_training=True)
    if Path(args.output_dir).resolve().is_relative_to(Path(data_args.input_dir).resolve()):
        raise ASPError("output_dir is inside input_dir, so its files would be read as corpus.")

    corpus, length = scripting.Corpus(data_args.input_dir, data_args.encoding), data_args.max_seq_length
    cache = Path(data_args.data_cache or Path(args.output_dir, "data_cache"))
    with args.main_process_first(desc="tokenizing"):
        tokenizer = get_tokenizer(model_args, corpus, cache / f"tokenizer-{args.process_index}", checkpoint)
        config = get_config(model_args, args, tokenizer, length)
        scripting.check_same_model(checkpoint, config)
        train, validation, test = corpus.split(data_args.split, length, tokenizer, config.vocab_size, cache)
    for name, part in {"do_train": train, "do_eval": validation, "do_predict": test}.items():
        if getattr(args, name) and not len(part):
            raise ASPError(f"split {data_args.split} leaves no data for {name}.")
    if args.do_train:
        base = model_args.model_name_or_path if model_args.continue_training else None
        scripting.check_same_inputs(args, checkpoint, base, corpus, args.allow_changed_inputs)
    model, models_tokenizer = get_model(model_args, args, config)
    if tokenizer is None:
        tokenizer = models_tokenizer
    if model_args.continue_training and model_args.model_name_or_path:
        choose_teacher(args, model, tokenizer, model_args.model_name_or_path, checkpoint, length)
    if args.max_steps <= 0:
        args.max_steps = max(int(args.num_train_epochs * len(train) / args.samples_per_step), 1)

    # This is all of the sparse part. Both are an ASPTrainer, which follows `asp` and the `asp_*` flags.
    trainer = (AutoPretrainingTrainer if args.enable_auto_parallel else PretrainingTrainer)(
        model=model,
        criterion=LlamaPretrainingCriterion3DAuto(config) if args.enable_auto_parallel else None,
        args=args,
        # Paddle's loader crashes on tensors that are made in a worker.
        data_collator=partial(default_data_collator, return_tensors="np"),
        train_dataset=train.shuffled(args.asp_max_steps * args.samples_per_step, args.seed),
        eval_dataset=validation,
        tokenizer=tokenizer,
    )
    if args.do_train:
        trainer.save_metrics("train", trainer.train(resume_from_checkpoint=checkpoint).metrics)
        trainer.save_model()
    metrics = trainer.perplexity(validation, "eval") if len(validation) else {}
    if args.do_predict:
        metrics |= trainer.perplexity(test, "test")
    trainer.save_metrics("eval", metrics | scripting.report_sparsity(trainer))


if __name__ == "__main__":
    with scripting.short_errors():
        main()
