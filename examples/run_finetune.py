"""Tune a language model on chats, sparse, in full or with LoRA. The loss covers the answers only.

python examples/run_finetune.py llm_configs/smollm2/lora_argument.json
"""

# First, because it says what to install if Paddle is missing.
from paddlenlp_asp import scripting

# isort: split
from paddlenlp_asp.scripting import InstructionArguments, TuningArguments


def main() -> None:
    scripting.check_command_line(__file__, required=["model_name_or_path", "dataset_name_or_path"])
    task, args = scripting.parse_arguments(TuningArguments, InstructionArguments, about=__doc__)
    with scripting.running(args) as checkpoint:
        chats = scripting.ChatModel(task, args, checkpoint)

        # The sparse part. The Trainer prunes a dense model by itself, but an adapter wins little back.
        # So a dense base is pruned and recovered first, and the Trainer saves it in output_dir/pruned_base.
        model = chats.model
        if task.lora:
            chats.prune_base()
            model = chats.with_adapter()
        trainer = scripting.LanguageModelTrainer(
            model=model,
            args=args,
            data_collator=chats.collate,
            train_dataset=chats.data.get("train"),
            eval_dataset=chats.data.get("dev"),
            tokenizer=chats.tokenizer,
        )

        if args.do_train:
            trainer.save_metrics("train", trainer.train(resume_from_checkpoint=checkpoint).metrics)
            trainer.save_model(merge_tensor_parallel=args.tensor_parallel_degree > 1)
            chats.remove_work()
        metrics: dict[str, float] = {}
        if "dev" in chats.data:
            metrics |= trainer.perplexity(chats.data["dev"], "eval")
        if args.do_predict:
            metrics |= trainer.perplexity(chats.data["test"], "test")
        if task.lora and args.do_train:
            print(f"To merge the adapter: {chats.merge_command()}")
        trainer.save_metrics("eval", metrics | scripting.report_sparsity(trainer))


if __name__ == "__main__":
    with scripting.short_errors():
        main()
