import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from paddlenlp import transformers
from paddlenlp.transformers import AutoModelForCausalLM, AutoTokenizer
from paddlenlp.utils.log import logger

from paddlenlp_asp import ASPError, load_pretrained
from paddlenlp_asp.config import CALIBRATION_TOKENS
from paddlenlp_asp.scripting import parse_arguments
from tests.support import (
    ROOT,
    as_flags,
    assert_same,
    example,
    is_2_4,
    linears,
    run_example,
    weights,
)

QUICKSTART = ROOT / "llm_configs/quickstart.json"
TINY = {
    "vocab_size": 384,
    "hidden_size": 32,
    "intermediate_size": 64,
    "max_seq_length": 16,
    "max_steps": 8,
    "warmup_steps": 1,
    "save_steps": 4,
    "eval_iters": 2,
}


def pretrain(folder, **flags):
    return run_example("run_pretrain", QUICKSTART, **TINY | {"output_dir": folder} | flags)


def saved(folder):
    return weights(load_pretrained(folder)[0])


def command(*words):
    script = [sys.executable, str(ROOT / "examples/run_pretrain.py")]
    return subprocess.run([*script, *map(str, words)], capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_the_quick_start_learns_a_sparse_model_that_stock_paddlenlp_loads(tmp_path):
    done = command(QUICKSTART, *as_flags(TINY | {"output_dir": tmp_path, "max_steps": 60, "save_steps": 60}))
    closing = "Sparsity check passed: all 14 pruned weights are 2:4. Loss: "
    assert done.stdout.splitlines()[-2].startswith(closing) and closing not in done.stderr, done.stderr
    assert done.stdout.splitlines()[-1].startswith("No verdict: no trained dense model")
    assert "14 weights pruned" in done.stderr and "global_step: 60" in done.stderr
    # A progress bar redraws one line, and does so more often on a slow machine.
    lines = [line for line in done.stderr.splitlines() if not line.startswith("Tokenizing")]
    assert len(lines) < 25 and "WARN" not in done.stderr.upper(), done.stderr
    perplexity = json.loads((tmp_path / "eval_results.json").read_text())["eval_perplexity"]
    assert f"Validation perplexity: {perplexity:.2f}" in done.stdout
    assert perplexity < TINY["vocab_size"] / 3
    assert all(map(is_2_4, linears(weights(AutoModelForCausalLM.from_pretrained(str(tmp_path)))).values()))
    tokenizer = AutoTokenizer.from_pretrained(str(tmp_path))
    assert (
        tokenizer.decode(tokenizer("if x:\n  pass")["input_ids"], skip_special_tokens=True) == "if x:\n  pass"
    )


def test_a_run_that_keeps_its_recipe_reads_the_same_windows(tmp_path):
    flags = {"asp_method": "magnitude", "max_steps": 4, "save_total_limit": 9}
    pretrain(tmp_path / "whole", asp_recipe="retrain", **flags)
    shutil.copytree(tmp_path / "whole/checkpoint-8", tmp_path / "resumed/checkpoint-8")
    pretrain(tmp_path / "resumed", asp_recipe="fixed", **flags)
    assert_same(saved(tmp_path / "resumed"), saved(tmp_path / "whole"))


@pytest.mark.parametrize("verbose", [False, True])
def test_paddlenlps_notes_need_verbose_and_its_warnings_do_not(verbose, tmp_path, monkeypatch):
    monkeypatch.setattr(logger.handler, "stream", stream := io.StringIO())
    pretrain(tmp_path, max_steps=1, verbose=verbose)
    logger.warning("A warning.")
    assert ("Running training" in stream.getvalue()) == verbose and "A warning." in stream.getvalue()


def test_resumes_by_itself_exactly(tmp_path, log):
    pretrain(tmp_path, asp_start_step=6, asp_calibration_samples=16)
    final = saved(tmp_path)
    shutil.rmtree(tmp_path / "checkpoint-8")
    for _ in ("interrupted", "finished"):
        log.clear()
        pretrain(tmp_path, asp_start_step=6, asp_calibration_samples=16)
        assert "Resuming from" in log.text
        assert_same(saved(tmp_path), final)


def test_the_same_folder_again(tmp_path):
    trained = pretrain(tmp_path)
    assert pretrain(tmp_path, do_train=False)["eval_perplexity"] == trained["eval_perplexity"]
    with pytest.raises(ASPError, match="has hidden_size 32, not 64"):
        pretrain(tmp_path, hidden_size=64)
    with pytest.raises(ASPError, match="takes one checkpoint"):
        pretrain(tmp_path, resume_from_checkpoint=tmp_path)


def test_an_overwritten_run_is_never_resumed(tmp_path, log):
    pretrain(tmp_path)
    pretrain(tmp_path, overwrite_output_dir=True, max_steps=4)
    pretrain(tmp_path, max_steps=4)
    assert f"Resuming from {tmp_path / 'checkpoint-4'}" in log.text
    assert (tmp_path / "overwritten/checkpoint-8/config.json").is_file()


def test_a_resumed_run_outlives_its_checkpoint(tmp_path):
    pretrain(tmp_path, max_steps=4)
    pretrain(tmp_path, max_steps=16, save_total_limit=1)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-16"]


def test_a_model_in_another_format_does_not_shadow_the_new_one(tmp_path):
    pretrain(tmp_path, asp=False)
    pretrain(tmp_path, overwrite_output_dir=True, unified_checkpoint=False)
    assert all(map(is_2_4, linears(saved(tmp_path)).values()))
    assert (tmp_path / "overwritten/model.safetensors.index.json").is_file()


def test_continues_a_dense_model(tmp_path, log):
    assert "asp_pattern" not in pretrain(tmp_path / "dense", asp=False)
    assert all(w.all() for w in linears(saved(tmp_path / "dense")).values())
    flags = {"model_name_or_path": tmp_path / "dense", "continue_training": True, "split": "8,1,1"}
    assert "test_perplexity" in pretrain(tmp_path / "sparse", do_predict=True, **flags)
    assert "auto chose reconstruct" in log.text
    dense = saved(tmp_path / "dense")
    assert all(
        is_2_4(w) and (w != dense[name]).all() for name, w in linears(saved(tmp_path / "sparse")).items()
    )


def test_a_short_run_calibrates_on_the_corpus_and_not_on_its_own_few_samples(tmp_path, monkeypatch):
    def counting(context, candidates, batches, *_):
        counts.append(sum(batch.kwargs["input_ids"].size for batch in batches))

    counts = []
    monkeypatch.setattr("paddlenlp_asp.pruning.prune.calibrate", counting)
    pretrain(tmp_path, asp_method="wanda", max_steps=1)
    # The model's own text takes the place of the last third.
    assert counts == [pytest.approx(2 / 3 * CALIBRATION_TOKENS, rel=0.01)]


def test_preprocessed_ids_need_no_tokenizer(tmp_path):
    np.save(tmp_path / "cycle_ids.npy", np.arange(4000, dtype=np.uint16) % 7)
    flags = {"input_dir": tmp_path / "cycle", "max_steps": 40, "learning_rate": 0.02}
    assert pretrain(tmp_path / "out", **flags)["eval_perplexity"] < 1.5


@pytest.mark.hub
@pytest.mark.exhaustive
def test_the_smollm2_config(tmp_path):
    flags = {"num_hidden_layers": 1, "max_seq_length": 16, "max_steps": 2, "eval_iters": 1, "warmup_steps": 1}
    # So that the kept weights change by training alone.
    flags["asp_method"] = "wanda"
    run_example(
        "run_pretrain", ROOT / "llm_configs/smollm2/pretrain_argument.json", output_dir=tmp_path, **flags
    )
    before = weights(load_pretrained("HuggingFaceTB/SmolLM2-135M", num_hidden_layers=1)[0])
    for name, w in linears(saved(tmp_path)).items():
        assert is_2_4(w)
        assert 0 < abs(w - before[name])[w != 0].max() < 0.01


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"input_dir": "/nowhere/corpus.txt"}, "No such file"),
        ({"asp_pattern": "2of4"}, "Unknown pattern"),
        ({"continue_training": True}, "needs model_name_or_path"),
        ({"num_attention_heads": 5}, "not a multiple"),
        ({"num_key_value_heads": 3}, "not a multiple"),
        ({"per_device_train_batch_size": 0}, "an integer above 0"),
        ({"report_to": "foo"}, "Unknown report_to"),
        ({"input_dir": "/"}, "inside input_dir"),
        ({"do_predict": True}, "no data for do_predict"),
        ({"vocab_size": 100}, "at least 300"),
        ({"resume_from_checkpoint": "/nowhere"}, "not a folder"),
    ],
)
def test_mistakes(flags, message, tmp_path):
    with pytest.raises(ASPError, match=message):
        pretrain(tmp_path, **flags)


@pytest.mark.slow
def test_a_mistake_is_one_line_without_a_traceback(tmp_path):
    (tmp_path / "empty.txt").touch()
    done = command(QUICKSTART, "--input_dir", tmp_path / "empty.txt", "--output_dir", tmp_path / "out")
    assert done.returncode == 2
    assert (
        done.stderr.splitlines()[-1] == f"error: The corpus is empty: {tmp_path / 'empty.txt'} has no text."
    )
    assert "Traceback" not in done.stderr


# Each key of PaddleNLP's llm/config/*/pretrain_argument.json, with the kinds of value that it has there.
STOCK_VALUES = [
    (("model_name_or_path", "tokenizer_name_or_path"), ["maker/model"]),
    (("input_dir",), ["./data"]),
    (("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"), [1, 2]),
    (("tensor_parallel_degree", "pipeline_parallel_degree", "sharding_parallel_degree"), [1]),
    (("virtual_pp_degree", "expert_parallel_degree", "logging_steps", "dataloader_num_workers"), [1]),
    (("max_steps", "save_steps", "eval_steps", "warmup_steps", "max_seq_length"), [1000]),
    (("eval_accumulation_steps", "num_train_epochs", "num_hidden_layers", "save_total_limit"), [2]),
    (("learning_rate", "min_learning_rate", "weight_decay", "warmup_ratio", "max_grad_norm"), [3e-05]),
    (("continue_training", "distributed_dataloader"), [0, 1]),
    (("sequence_parallel",), [0]),
    (("do_train", "do_eval", "do_predict", "disable_tqdm", "unified_checkpoint"), [True]),
    (("use_flash_attention", "use_fused_rms_norm", "use_fused_rope", "recompute"), [True, False]),
    (("fp16", "load_best_model_at_end"), [False, True]),
    (("bf16",), [True, False]),
    (("fp16_opt_level",), ["O2"]),
    (("sharding",), ["stage2"]),
    (("recompute_granularity",), ["full"]),
    (("evaluation_strategy", "save_strategy"), ["epoch"]),
    (("metric_for_best_model",), ["accuracy"]),
]


@pytest.mark.parametrize("which", [0, -1])
def test_the_keys_of_paddlenlps_own_configs(which, tmp_path, monkeypatch):
    # Half precision would patch Paddle for the tests that follow.
    monkeypatch.setattr("paddlenlp_asp.integrations.paddlenlp.arguments.enable_cpu_parallel", lambda: None)
    settings = {name: values[which] for names, values in STOCK_VALUES for name in names}
    (path := tmp_path / "a.json").write_text(
        json.dumps(settings | {"asp": True, "output_dir": str(tmp_path)})
    )
    script = example("run_pretrain")
    classes = script.ModelArguments, script.DataArguments, script.PretrainingArguments
    model, data, args = parse_arguments(*classes, argv=[str(path)])
    assert (model.continue_training, data.max_seq_length, args.asp) == (bool(which), 1000, True)


@pytest.mark.parametrize("family", ["ChatGLMv2", "DeepseekV2", "GPT", "Mixtral", "Qwen2Moe", "Yuan"])
def test_the_models_of_paddlenlps_own_configs(family, tmp_path):
    getattr(transformers, f"{family}Config")().save_pretrained(str(tmp_path))
    script = example("run_pretrain")
    args = script.PretrainingArguments(str(tmp_path))
    assert script.get_config(script.ModelArguments(str(tmp_path)), args, None, 512).seq_length == 512


def test_the_best_model_may_be_chosen_by_accuracy(tmp_path):
    results = pretrain(tmp_path, eval_steps=4, metric_for_best_model="accuracy")
    state = json.loads((tmp_path / "checkpoint-8/trainer_state.json").read_text())
    assert 0 < state["best_metric"] == results["eval_accuracy"] < 1


def test_distillation_by_one_flag(tmp_path):
    def run(name, **flags):
        return run_example("run_pretrain", QUICKSTART, **TINY | flags, output_dir=tmp_path / name)

    with pytest.raises(ASPError, match="random weights"):
        run("rejected", asp_distill=True)
    run("dense", asp=False)
    dense = {"model_name_or_path": tmp_path / "dense", "continue_training": True, "asp_method": "wanda"}
    plain, distilled = run("plain", **dense), run("distilled", asp_distill=True, **dense)
    assert distilled["asp_pruned_weights"] == 14 and distilled["eval_loss"] != plain["eval_loss"]
