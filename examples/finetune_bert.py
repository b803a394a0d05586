"""Finetune a BERT on sentences or pairs, for classes or scores: dense, then pruned to N:M, then retrained.

    python examples/finetune_bert.py --model_name_or_path sentence-transformers/all-MiniLM-L6-v2 \\
        --train_file train.tsv --validation_file dev.tsv --output_dir out --asp true \\
        --do_predict --test_file test.tsv
"""

from pathlib import Path

# First, because it says what to install if Paddle is missing.
from paddlenlp_asp import scripting

# isort: split
from paddlenlp_asp import ASPTrainer
from paddlenlp_asp.scripting import ClassifierArguments, FinetuningArguments


def main() -> None:
    scripting.check_command_line(__file__, required=["model_name_or_path"])
    task, args = scripting.parse_arguments(ClassifierArguments, FinetuningArguments, about=__doc__)
    with scripting.running(args) as checkpoint:
        classifier = scripting.Classifier(task, args, checkpoint)

        # This is all of the sparse part. With `--asp true` it trains dense, prunes, and retrains.
        trainer = ASPTrainer(
            model=classifier.model,
            criterion=classifier.problem,
            args=args,
            train_dataset=classifier.train,
            eval_dataset=classifier.validation,
            tokenizer=classifier.tokenizer,
            compute_metrics=classifier.problem.metrics,
            callbacks=args.callbacks(),
        )
        scores = scripting.ScoreAroundPruning(trainer, classifier.problem)
        if classifier.validation:
            trainer.add_callback(scores)

        if args.do_train:
            trainer.train(resume_from_checkpoint=checkpoint)
            trainer.save_model()
        if args.do_predict:
            path = Path(args.output_dir, "predict_results.txt")
            classifier.write_predictions(trainer, path)
            print(f"The predictions are in {path}.")
        if args.do_train or classifier.validation:
            metrics = scores.report(trainer.evaluate()) if classifier.validation else {}
            trainer.save_metrics("eval", metrics | scripting.report_sparsity(trainer))


if __name__ == "__main__":
    with scripting.short_errors():
        main()
