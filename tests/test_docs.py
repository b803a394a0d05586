import dataclasses
import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddlenlp.trainer import PdArgumentParser, TrainingArguments
from paddlenlp.transformers import BertTokenizer

import paddlenlp_asp
from paddlenlp_asp import ASPTrainingArguments, load_pretrained, prune_model, verify
from paddlenlp_asp.cli import main, parse
from paddlenlp_asp.data.text import Text
from tests.models.family_table import table
from tests.ranks import on_ranks
from tests.support import (
    ROOT,
    Tokens,
    assert_trained_sparse,
    bert,
    is_2_4,
    linears,
    llama,
    trainer_for,
    weights,
)
from tests.workflows.support import WORDS, build, chat_model, run, save, write_lines
from tests.workflows.test_functions import SENTENCES

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}


def snippets():
    for page, text in PAGES.items():
        if page == "README_zh.md":
            continue
        for index, (skipped, code) in enumerate(
            re.findall(r"(<!-- not run.*?\n)?```python\n(.*?)```", text, re.S)
        ):
            marks = [pytest.mark.hub] * ("sentence-transformers/" in code)
            yield pytest.param(code, bool(skipped), id=f"{page}-{index}", marks=marks)


def is_tuned_sparse(code, folder):
    shutil.rmtree(folder / "pruned")
    before = weights(load_pretrained(chat_model(folder / "pruned"))[0])
    records = [
        json.loads(line)
        for line in re.findall(r'{"(?:messages|src)".*}', PAGES["docs/instruction_tuning.md"])
    ]
    write_lines(folder / "chats.jsonl", [records[0]] * 2)
    write_lines(folder / "pairs.jsonl", [records[-1]] * 2)
    exec(code, names := {})
    if "sft" in code and "DPO" not in code:
        assert (
            names["tokenizer"].eos_token_id
            in next(iter(names["trainer"].get_train_dataloader()))["labels"].numpy()
        )
    output = Path(names["trainer"].args.output_dir)
    assert_trained_sparse(weights(load_pretrained(output)[0]), before, moved=0.9)
    return (output / "chat_template.jinja").is_file()


def run_snippet(code, folder):
    """With what the pages take for granted. Returns whether it did what it is there to show."""
    os.chdir(folder)
    prune_model(pruned := llama())
    pruned.save_pretrained("pruned")
    model = llama()
    names = {
        "model": model,
        "args": trainer_for(model, "out").args,
        "data": Tokens(),
        "token_ids": Tokens(2).ids,
        "features": np.ones((2, 8), "float32"),
        "optimizer": paddle.optimizer.AdamW(parameters=model.parameters()),
        "__name__": __name__,
    }
    if "onnxruntime" in code:
        prune_model(classifier := bert())
        classifier.save_pretrained("bert")
        for format in ("onnx", "inference"):
            main(["export", "bert", "--format", format, "--output_dir", f"bert-{format}"])
        names["feed"] = dict.fromkeys(
            ["input_ids", "token_type_ids", "attention_mask"], np.ones((2, 5), "int64")
        )
    if "DENSE" in code:
        shutil.rmtree("pruned")
        dense = save(build("BertForSequenceClassification"), folder / "dense", pruned=False, tokenizer=True)
        exec(code, {"DENSE": dense, "sentences": SENTENCES, "test_sentences": SENTENCES[:9]})
        return verify("recovered").ok
    if "paddlenlp.trl" in code:
        return is_tuned_sparse(code, folder)
    exec(code, names)
    if "onnxruntime" in code:
        return np.allclose(names["onnx_logits"], names["paddle_logits"].numpy(), atol=1e-4)
    if "PreTrainingArguments" in names:
        words = ["--output_dir", "out", "--asp", "true", "--device", "cpu", "--report_to", "none"]
        (args,) = PdArgumentParser(names["PreTrainingArguments"]).parse_args_into_dataclasses(words)
        names["PretrainingTrainer"](model=model, args=args, train_dataset=Tokens()).train()
    if "enable_static" in code:
        weight = next(
            tensor for tensor in names["main"].global_block().all_parameters() if len(tensor.shape) == 2
        )
        return is_2_4(np.array(paddle.static.global_scope().find_var(weight.name).get_tensor()))
    if "num_labels=3" in code:
        return names["model"].classifier.weight.shape == [384, 3]
    return all(
        map(is_2_4, linears(weights(load_pretrained("merged")[0] if "merged" in code else model)).values())
    )


@pytest.mark.parametrize(("code", "skipped"), snippets())
def test_python_snippets(code, skipped, tmp_path):
    assert compile(code, "snippet", "exec") if skipped else on_ranks(1, run_snippet, code, tmp_path)[0]


def calibrates_under_the_sft_trainer(code, folder):
    os.chdir(folder)
    dense = weights(load_pretrained(chat_model(folder / "pruned", pruned=False))[0])
    write_lines(folder / "chats.jsonl", [{"messages": [{"role": "user", "content": "A model"}]}] * 2)
    exec(code, {})
    tuned = linears(weights(load_pretrained("sft")[0]))
    return all(
        is_2_4(weight) and abs(weight - dense[name])[weight != 0].max() > 0.01
        for name, weight in tuned.items()
    )


def test_a_dense_model_is_calibrated_under_the_sft_trainer(tmp_path):
    code = re.findall(r"```python\n(.*?)```", PAGES["docs/instruction_tuning.md"], re.S)[-2]
    assert on_ranks(1, calibrates_under_the_sft_trainer, code, tmp_path)[0]


def history_of_dpo_on_a_dense_model(code, folder):
    os.chdir(folder)
    chat_model(folder / "pruned", pruned=False)
    pair = json.loads(re.findall(r'{"src".*}', PAGES["docs/instruction_tuning.md"])[-1])
    write_lines(folder / "pairs.jsonl", [pair, pair | {"src": ["A model"]}])
    exec(code, names := {})
    return names["trainer"].state.log_history


def test_the_dpo_trainer_calibrates_and_says_what_that_cost(tmp_path):
    code = re.findall(r"```python\n(.*?)```", PAGES["docs/instruction_tuning.md"], re.S)[-1]
    first = on_ranks(1, history_of_dpo_on_a_dense_model, code, tmp_path)[0][0]
    # The model starts as its own reference.
    assert first["asp_dense_loss"] == pytest.approx(np.log(2), abs=1e-4) != first["asp_pruned_loss"]


def test_commands_parse():
    lines = [
        line
        for text in PAGES.values()
        for line in re.findall(r"^paddlenlp-asp (.*)", text.replace("\\\n", ""), re.M)
    ]
    assert {parse(shlex.split(line)).command for line in lines} == {
        "bench",
        "compress",
        "prune",
        "recover",
        "compare",
        "eval",
        "verify",
        "export",
    }


@pytest.mark.parametrize(
    "command", ["bench", "compress", "prune", "recover", "compare", "eval", "verify", "export"]
)
def test_the_example_in_a_commands_help_parses(command, capsys):
    program, *words = shlex.split(run(capsys, command, "--help").out.partition("example:")[2])
    assert program == "paddlenlp-asp" and parse(words).command == command


def test_the_version_is_the_packages(capsys):
    number = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)[1]
    assert run(capsys, "--version").out == f"paddlenlp-asp {number}\n"


def test_the_flag_table_is_the_code():
    stock = {field.name for field in dataclasses.fields(TrainingArguments)}
    spelled = {None: "", False: "false"}
    flags = {
        field.name: spelled[field.default]
        if field.default is None or field.default is False
        else str(field.default)
        for field in dataclasses.fields(ASPTrainingArguments)
        if field.name not in stock | {"use_causal_mask"}
    }
    table = PAGES["docs/training.md"].partition("## Flags")[2].partition("\n## ")[0]
    assert dict(re.findall(r"^\| `(\w+)` \| ?`?([^|`]*?)`? \|", table, re.M)) == flags


def test_the_family_table_is_the_code():
    assert table() in PAGES["docs/models.md"]


def test_the_api_reference_has_every_public_name_with_its_signature():
    page = " ".join(PAGES["docs/api.md"].split())
    for name in paddlenlp_asp.__all__:
        if inspect.isfunction(function := getattr(paddlenlp_asp, name)):
            bare = [
                one.replace(annotation=one.empty) for one in inspect.signature(function).parameters.values()
            ]
            assert f"{name}{inspect.Signature(bare)}" in page
        else:
            assert f"`{name}" in page


def code_blocks(page):
    return re.findall(r"```(sh|python)\n(.*?)```", PAGES[page], re.S)


def test_the_chinese_readme_has_the_same_code_links_and_figures():
    def facts(page):
        links = re.findall(r"\]\((docs.*?)\)", PAGES[page])
        return code_blocks(page), links, sorted(re.findall(r"\d+\.\d+", PAGES[page]))

    assert facts("README_zh.md") == facts("README.md")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_shell_commands_run_as_written(page, tmp_path):
    """Tiny models in folders with the hub's names stand in for the real ones. `.ci/run` installs."""
    for name in ("examples", "llm_configs"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    words = Counter(re.findall(r"[a-z]+", " ".join(chunk.text for chunk in Text("builtin:pydoc").chunks())))
    vocabulary = [*WORDS[:5], *(word for word, _ in words.most_common(400))]
    encoder = build(
        "BertModel", vocab_size=405, num_hidden_layers=1, max_position_embeddings=128, initializer_range=0.05
    )
    # Compressing a dense model has tests of its own, and would take a minute here.
    source = save(encoder, tmp_path / "sentence-transformers/all-MiniLM-L6-v2", pruned=page == "README.md")
    (source / "vocab.txt").write_text("\n".join(vocabulary))
    BertTokenizer(str(source / "vocab.txt")).save_pretrained(str(source))
    (tmp_path / "HuggingFaceTB").mkdir()
    chat_model(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct", pruned=False)
    for name in ("train", "dev", "test"):
        rows = [f"{at}\tthe object\t{vocabulary[5 + at]}\t{at / 5}" for at in range(20)]
        (tmp_path / f"{name}.tsv").write_text("\n".join(["index\tsentence1\tsentence2\tscore", *rows]))
    script = "".join(code for kind, code in code_blocks(page) if kind == "sh" and "pip install" not in code)
    env = os.environ | {
        "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "HF_HUB_OFFLINE": "1",
    }
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-2000:]
    assert all(
        verify(tmp_path / name).ok
        for name in {"README.md": ["small", "tuned", "chat-model"]}.get(page, ["topics-int8"])
    )


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", text)):
            path = (ROOT / page).parent / target if target else ROOT / page
            assert path.exists(), (page, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ], (page, anchor)
    assert all(f"({page})" in PAGES["README.md"] for page in PAGES if page != "README.md")
