import json
import shlex
import tracemalloc

import numpy as np
import pytest
from paddlenlp.transformers import AutoModelForCausalLM, AutoTokenizer

from paddlenlp_asp import export, load_pretrained, verify
from paddlenlp_asp.cli import main
from paddlenlp_asp.data.text import Text
from paddlenlp_asp.models import qwen3
from paddlenlp_asp.scripting.answers import encode_chats
from paddlenlp_asp.tasks import task_of
from paddlenlp_asp.tasks.sample_maker import SampleMaker
from tests.ranks import on_ranks
from tests.support import ROOT, is_2_4, linears, run_example, weights
from tests.workflows.support import TEMPLATE, build, chat_model, save, write_lines

CHATS = [
    {"src": f"A {word} model", "tgt": "keeps two weights"} for word in ("sparse", "tensor", "last", "two")
] * 4
QUICK = {
    "max_steps": 6,
    "warmup_steps": 0,
    "learning_rate": 0.01,
    "max_length": 64,
    "report_to": "none",
    "device": "cpu",
}
LORA = {"lora": True, "base_recovery_steps": 4}


def prepared(folder, model=None):
    (folder / "data").mkdir()
    for part in ("train", "dev"):
        write_lines(folder / f"data/{part}.json", CHATS)
    if model is None:
        chat_model(folder / "dense", pruned=False)
    else:
        (save(model, folder / "dense", pruned=False, tokenizer=True) / "chat_template.jinja").write_text(
            TEMPLATE
        )
    return QUICK | {
        "model_name_or_path": folder / "dense",
        "dataset_name_or_path": folder / "data",
        "output_dir": folder / "out",
    }


@pytest.mark.parametrize("rewrites_history", [False, True])
def test_the_loss_covers_each_answer_and_nothing_else(rewrites_history, tmp_path):
    model, tokenizer = load_pretrained(chat_model(tmp_path / "model"))
    if rewrites_history:
        tokenizer.init_chat_template(
            TEMPLATE.replace("{{ m.content }}", "{{ m.content if loop.last or m.role == 'user' else 'A' }}")
        )
    maker = SampleMaker(task_of(model, tokenizer), 128)
    chat = {"system": "cores", "src": ["A model", "every four"], "tgt": ["keeps two", "weights"]}
    samples = encode_chats(Text([chat]), maker, 100)[::-1]
    learned = [tokenizer.decode(one["labels"][one["labels"] >= 0].tolist()) for one in samples]
    assert " ".join(learned).replace("</s>", " </s> ").split() == ["keeps", "two", "</s>", "weights", "</s>"]
    assert all((one["labels"][:-1] == one["input_ids"][1:])[one["labels"][:-1] >= 0].all() for one in samples)
    assert (encode_chats(Text([chat]), maker, 3)[-1]["labels"] >= 0).argmax() == 2


def test_lora_on_a_dense_model_resumes_and_merges_for_paddlenlp(tmp_path, capsys):
    config, flags = (
        ROOT / "llm_configs/smollm2/lora_argument.json",
        prepared(tmp_path) | LORA | {"save_total_limit": 9},
    )
    first = run_example("run_finetune", config, **flags)
    printed = capsys.readouterr().out
    assert printed.splitlines()[-1].startswith(first["asp_verdict"]) and "What is the capital" in printed
    assert first["asp_dense_general_perplexity"] != first["asp_final_general_perplexity"]
    words = shlex.split(printed.rpartition("paddlenlp-asp")[2].splitlines()[0])
    assert main([word.replace("hf", "paddle") if word == "hf" else word for word in words]) == 0
    merged = AutoModelForCausalLM.from_pretrained(str(tmp_path / "out-merged"))
    base = weights(load_pretrained(tmp_path / "out/pruned_base")[0])
    assert all(
        is_2_4(weight) and (weight != base[name])[weight != 0].all()
        for name, weight in linears(weights(merged)).items()
    )
    assert AutoTokenizer.from_pretrained(str(tmp_path / "out-merged")).chat_template is not None
    scored = run_example(
        "run_finetune",
        **flags
        | {
            "model_name_or_path": tmp_path / "out-merged",
            "output_dir": tmp_path / "scored",
            "do_eval": True,
            "per_device_eval_batch_size": 4,
        },
    )
    assert scored["eval_loss"] == pytest.approx(first["eval_loss"], abs=1e-4)
    resumed = run_example(
        "run_finetune", config, resume_from_checkpoint=tmp_path / "out/checkpoint-4", **flags
    )
    assert resumed["eval_loss"] == pytest.approx(first["eval_loss"], abs=1e-6)


def test_a_config_in_the_form_of_paddlenlps_own(tmp_path):
    stock = {
        "evaluation_strategy": "epoch",
        "save_strategy": "epoch",
        "load_best_model_at_end": True,
        "src_length": 1024,
    }
    stock |= {
        "metric_for_best_model": "accuracy",
        "eval_with_do_generation": False,
        "zero_padding": False,
        "pissa": False,
    }
    stock |= {
        "recompute": True,
        "use_flash_attention": True,
        "do_train": True,
        "eval_accumulation_steps": 16,
        "sharding": "stage2",
    }
    (config := tmp_path / "sft_argument.json").write_text(
        json.dumps(stock | {"pipeline_parallel_config": "disable_p2p_cache_shape"})
    )
    results = run_example("run_finetune", config, **prepared(tmp_path) | {"max_steps": 30})
    assert results["eval_accuracy"] > 0.8 and verify(tmp_path / "out").ok


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sft", "lora"])
def test_the_configs_for_8_gpus_run_on_cpu_ranks(name, tmp_path):
    config, flags = (
        ROOT / f"llm_configs/llama/{name}_argument.json",
        prepared(tmp_path) | {"gradient_accumulation_steps": 2},
    )
    if name == "lora":
        flags |= LORA
    results = on_ranks(2, run_example, "run_finetune", config, **flags)[0]
    assert results["asp_pruned_weights"] == 14 and np.isfinite(results["eval_loss"])
    if name == "lora":
        export(
            tmp_path / "out/pruned_base",
            adapter=tmp_path / "out",
            format="hf",
            output_dir=tmp_path / "merged",
        )
    assert verify(tmp_path / ("merged" if name == "lora" else "out")).ok


@pytest.mark.slow
def test_qwen3_trains_alike_under_tensor_and_pipeline_parallel(tmp_path):
    model = build(
        "Qwen3ForCausalLM", vocab_size=320, head_dim=12, num_key_value_heads=2, max_position_embeddings=64
    )
    flags = prepared(tmp_path, model) | {
        "asp_method": "magnitude",
        "gradient_accumulation_steps": 2,
        "per_device_train_batch_size": 8,
        "pad_to_max_length": True,
        # A pipeline has no teacher.
        "asp_distill": False,
    }
    run_example("run_finetune", **flags)
    wanted = weights(tuned := load_pretrained(tmp_path / "out")[0])
    norm = "qwen2.layers.0.self_attn.q_norm.weight"
    assert isinstance(tuned, qwen3.Qwen3ForCausalLM) and not np.allclose(
        wanted[norm], weights(model)[norm], atol=0.01
    )
    for mode in ("tensor", "pipeline"):
        on_ranks(
            2,
            run_example,
            "run_finetune",
            **flags | {"output_dir": tmp_path / mode, f"{mode}_parallel_degree": 2},
        )
        np.testing.assert_allclose(
            weights(load_pretrained(tmp_path / mode)[0])[norm], wanted[norm], atol=1e-3
        )


def test_one_file_of_chats_gives_some_up_for_evaluation(tmp_path, capsys):
    flags = prepared(tmp_path) | {
        "dataset_name_or_path": tmp_path / "data/train.json",
        "max_steps": 1,
        "asp_method": "magnitude",
    }
    assert "eval_loss" in run_example("run_finetune", ROOT / "llm_configs/smollm2/sft_argument.json", **flags)
    # One chat is held out, and its three copies go with it.
    assert "4 of the chats are held out" in capsys.readouterr().err


@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_that_held_chats_out_by_position_resumes_with_the_same_ones(stages, tmp_path):
    """Release d7ac3d3 held out every twentieth chat. Here that split is given as two files."""
    flags = prepared(tmp_path) | {"do_train": True, "do_eval": True, "asp_method": "magnitude"}
    chats = [{"src": "A model", "tgt": "keeps" + " two" * count} for count in range(1, 9)]
    for name, rows in {"data/train": chats[1:], "data/dev": chats[:1], "all": chats}.items():
        write_lines(tmp_path / f"{name}.json", rows)

    def tune(**more):
        if stages == 1:
            return run_example("run_finetune", **flags, **more)
        more |= {"pipeline_parallel_degree": stages, "gradient_accumulation_steps": 2}
        return on_ranks(stages, run_example, "run_finetune", **flags, **more)[0]

    first = tune(save_steps=3)
    flags["dataset_name_or_path"] = tmp_path / "all.json"
    resumed = tune(resume_from_checkpoint=tmp_path / "out/checkpoint-3")
    assert resumed["eval_loss"] == pytest.approx(first["eval_loss"], abs=1e-6)


@pytest.mark.parametrize("mode", ["full", "lora", pytest.param("pipeline", marks=pytest.mark.slow)])
def test_a_tuned_base_model_stops_at_the_end_of_its_turn(mode, tmp_path):
    """As in Qwen2.5, the template ends a turn with another special token, and then a line break."""
    flags = prepared(tmp_path) | {"asp_method": "magnitude", "do_train": True, "max_steps": 30}
    (tmp_path / "dense/chat_template.jinja").write_text(TEMPLATE.replace("eos_token", "bos_token + '\\n'"))
    (tmp_path / "dense/generation_config.json").write_text('{"eos_token_id": 2, "min_p": 0.1}')
    tuned = tmp_path / "out"
    if mode == "pipeline":
        more = {"pipeline_parallel_degree": 2, "gradient_accumulation_steps": 2, "max_steps": 1}
        on_ranks(2, run_example, "run_finetune", **flags | more)
    else:
        run_example("run_finetune", **flags, lora=mode == "lora", base_recovery_steps=4)
    if mode == "lora":
        export(tuned / "pruned_base", adapter=tuned, format="hf", output_dir=tmp_path / "shipped")
    else:
        export(tuned, format="hf", output_dir=tmp_path / "shipped")
    settings = json.loads((tmp_path / "shipped/generation_config.json").read_text())
    assert settings["eos_token_id"] == [1, 2] and settings["min_p"] == 0.1
    if mode == "full":
        model, tokenizer = load_pretrained(tuned)
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": CHATS[0]["src"]}], return_tensors="pd"
        )
        reply = model.generate(**prompt, max_new_tokens=30, use_cache=True)[0][0].tolist()
        assert len(reply) < 30 and reply.index(tokenizer.bos_token_id) == len(reply) - 1


def test_a_very_long_prompt_keeps_its_end_and_is_not_tokenized_whole(tmp_path):
    maker = SampleMaker(task_of(*load_pretrained(chat_model(tmp_path / "model"))), 16)
    short, long = (Text([{"src": "A model " * count, "tgt": "keeps two"}]) for count in (50, 100_000))
    (wanted,) = encode_chats(short, maker, 8)
    tracemalloc.start()
    (found,) = encode_chats(long, maker, 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_equal(found, wanted)
    assert peak < 5_000_000
