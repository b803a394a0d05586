"""What goes in comes out, through the commands and through a Trainer."""

import json
import shutil

import pytest
from paddlenlp.transformers import AutoModelForSequenceClassification
from tokenizers import Tokenizer

from paddlenlp_asp import ASPCallback, ASPError, export, load_pretrained, prune
from tests.support import trainer_for
from tests.workflows.support import SAMPLING, TEMPLATE, TEXT, build, chat_model, save, succeed

CARRIED = {
    "LICENSE": b"Apache",
    "LICENSE-APACHE-2.0.txt": b"",
    "MODEL_LICENSE": b"",
    "README_zh.md": b"",
    "README.md": "# 模型".encode(),
    "modules.json": b"[]",
    "1_Pooling/config.json": b"{}",
    "2_Dense/model.safetensors": b"\x00\xff",
}
LEFT = ["onnx/model.onnx", "tf_model.h5", ".git/HEAD", "checkpoint-5/config.json", "trainer_state.json"]
LEFT += ["older/model.safetensors", "older/config.json", "best.pt", "0_Transformer/model.safetensors"]
LEFT += [
    "credentials.json",
    "id_rsa",
    "train.csv",
    "tokenizer_corpus.txt",
    "vocab_words.csv",
    "license_keys.txt",
]
LEFT += ["notes/README.md", "1_Pooling/notes.txt", "3_Private/config.json", "train.py"]


def with_side_files(folder):
    for name, content in (CARRIED | dict.fromkeys(LEFT, b"{}")).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    for file, more in {"config.json": {"mine": {"a": 1}}, "tokenizer_config.json": {"mine": 2}}.items():
        (folder / file).write_text(json.dumps(read(folder / file) | more))
    return folder


def read(path):
    return json.loads(path.read_text())


def assert_carried(folder):
    for name, content in CARRIED.items():
        note, _, rest = (folder / name).read_bytes().rpartition(b"the dense model's.\n\n")
        assert rest == content and note.count(b"weights of this model are pruned") == name.startswith(
            "README"
        )
    assert not [name for name in LEFT if (folder / name).exists() and name != "trainer_state.json"]
    assert (
        read(folder / "config.json")["mine"] == {"a": 1}
        and read(folder / "tokenizer_config.json")["mine"] == 2
    )
    assert (folder / "chat_template.jinja").read_text() == TEMPLATE
    assert read(folder / "generation_config.json") == SAMPLING


def test_through_prune_recover_and_export(tmp_path, capsys):
    dense = with_side_files(chat_model(tmp_path / "dense", pruned=False))
    (text := tmp_path / "text.txt").write_text(TEXT)
    pruned, recovered, exported = (tmp_path / name for name in ("pruned", "recovered", "hf"))
    succeed(capsys, "prune", dense, "--method=magnitude", "--output_dir", pruned)
    training = ["--teacher", dense, "--train_file", text, "--max_steps", 1]
    succeed(capsys, "recover", pruned, *training, "--output_dir", recovered)
    succeed(capsys, "export", recovered, "--format", "hf", "--output_dir", exported)
    for folder in (pruned, recovered, exported):
        assert_carried(folder)
    assert not (exported / "trainer_state.json").exists()


@pytest.mark.parametrize("unified", [False, True])
def test_through_a_trainer_whose_source_is_gone(unified, tmp_path):
    model, tokenizer = load_pretrained(source := with_side_files(chat_model(tmp_path / "source")))
    shutil.move(source / "1_Pooling", tmp_path / "elsewhere")
    flags = {"max_steps": 2, "save_strategy": "steps", "save_steps": 2, "unified_checkpoint": unified}
    trainer = trainer_for(model, out := tmp_path / "out", [ASPCallback], **flags)
    trainer.tokenizer = tokenizer
    trainer.train()
    trainer.save_model()
    assert_carried(out)
    assert_carried(out / "checkpoint-2")
    assert {path.stat().st_mode & 0o777 for path in out.rglob("*") if path.is_file()} == {
        out.stat().st_mode & 0o666
    }
    assert load_pretrained(out)[1].apply_chat_template("a", tokenize=False) == "[user] a</s>[assistant] "

    (out / "README.md").write_text("Mine")
    model.generation_config.top_k = 7
    trainer.save_model()
    assert (out / "README.md").read_text() == "Mine"
    assert read(out / "generation_config.json") == SAMPLING | {"top_k": 7}


@pytest.mark.parametrize("template", ["New {{ messages }}", "{% generation %}New{% endgeneration %}"])
@pytest.mark.parametrize("had_one", [False, True])
def test_a_template_that_is_set_is_the_one_saved(template, had_one, tmp_path):
    source = chat_model(tmp_path / "source")
    if not had_one:
        (source / "chat_template.jinja").unlink()
    model, tokenizer = load_pretrained(source)
    tokenizer.init_chat_template(template)
    trainer = trainer_for(model, tmp_path / "out", [ASPCallback])
    trainer.tokenizer = tokenizer
    trainer.save_model()
    assert load_pretrained(tmp_path / "out")[1].apply_chat_template("a", tokenize=False).startswith("New")


def test_another_models_template_is_set_aside_and_no_settings_are_made_up(tmp_path, capsys):
    plain = save(build("LlamaForCausalLM"), tmp_path / "plain")
    (plain / "generation_config.json").unlink()
    for source in (chat_model(tmp_path / "chat"), plain):
        trainer_for(load_pretrained(source)[0], out := tmp_path / "out", [ASPCallback]).save_model()
    assert [path.relative_to(out).parent.name for path in out.rglob("*.jinja")] == ["overwritten"]
    succeed(capsys, "export", out, "--format", "hf", "--output_dir", tmp_path / "hf")
    assert not (tmp_path / "hf/generation_config.json").exists()


def test_tokens_that_only_tokenizer_json_lists_are_kept(tmp_path, capsys):
    source = save(build("BertModel"), tmp_path / "source", tokenizer=True)
    succeed(capsys, "export", source, "--format", "hf", "--output_dir", hf := tmp_path / "hf")
    (backend := Tokenizer.from_file(str(hf / "tokenizer.json"))).add_tokens(["covid19"])
    backend.save(str(hf / "tokenizer.json"))
    succeed(capsys, "prune", hf, "--method=magnitude", "--output_dir", tmp_path / "pruned")
    succeed(capsys, "export", tmp_path / "pruned", "--format", "hf", "--output_dir", tmp_path / "again")
    for folder in (hf, tmp_path / "pruned", tmp_path / "again"):
        assert load_pretrained(folder)[1]("a covid19")["input_ids"] == [2, 5, 16, 3]


def test_an_embedders_files_do_not_go_with_another_head(tmp_path):
    source = with_side_files(save(build("BertModel"), tmp_path / "source", tokenizer=True))
    model = load_pretrained(source, AutoModelForSequenceClassification)[0]
    trainer_for(model, tmp_path / "out", [ASPCallback]).save_model()
    assert [name for name in CARRIED if (tmp_path / "out" / name).exists()] == list(CARRIED)[:3]


def test_an_embedder_whose_config_names_a_head_that_it_lacks(tmp_path, capsys):
    succeed(
        capsys,
        "export",
        save(build("MPNetModel"), tmp_path / "a"),
        "--format",
        "hf",
        "--output_dir",
        hf := tmp_path / "hf",
    )
    (hf / "config.json").write_text(
        json.dumps(read(hf / "config.json") | {"architectures": ["MPNetForMaskedLM"]})
    )
    (hf / "1_Pooling").mkdir()
    assert type(load_pretrained(hf)[0]).__name__ == "MPNetModel"


def test_remote_code_goes_along_and_one_line_names_what_stays(tmp_path, capsys, log):
    source = save(build("BertModel"), tmp_path / "source", pruned=False)
    (source / "config.json").write_text(
        json.dumps(
            read(source / "config.json") | {"auto_map": {"AutoModel": "modeling_own.Own", "Bad": "../up.Up"}}
        )
    )
    code = {
        "modeling_own.py": "from .layers import Layer",
        "layers.py": "",
        "../up.py": "",
        "deploy.py": "",
        ".env": "",
    }
    for name, text in code.items():
        (source / name).write_text(text)
    (source / "linked").symlink_to(tmp_path)
    succeed(capsys, "prune", source, "--method=magnitude", "--output_dir", out := tmp_path / "new/out")
    assert {path.name for path in out.parent.rglob("*.py")} == {"modeling_own.py", "layers.py"}
    assert log.text.count("stay behind") == 1 and ": .env, deploy.py, linked." in log.text


def test_changed_settings_replace_the_originals_in_an_export(tmp_path, capsys):
    succeed(
        capsys,
        "export",
        save(build("LlamaForCausalLM"), tmp_path / "a"),
        "--format",
        "hf",
        "--output_dir",
        hf := tmp_path / "hf",
    )
    (hf / "config.json").write_text(
        json.dumps(original := read(hf / "config.json") | {"use_cache": True, "odd": None})
    )
    load_pretrained(hf, rope_theta=7.0)[0].save_pretrained(str(saved := tmp_path / "b"))
    succeed(capsys, "export", saved, "--format", "hf", "--output_dir", tmp_path / "again")
    rope = {"rope_theta": 7.0, "rope_parameters": {"rope_type": "default", "rope_theta": 7.0}}
    assert read(tmp_path / "again/config.json") == original | rope

    config = read(saved / "config.json")
    config["hf_origin"]["format_version"] = 2
    (saved / "config.json").write_text(json.dumps(config))
    with pytest.raises(ASPError, match="this release reads format 1"):
        load_pretrained(saved)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_the_note_on_a_model_card_follows_its_front_matter(encoding, newline, tmp_path):
    source = save(build("LlamaForCausalLM"), tmp_path / "dense", pruned=False)
    card = "---\nlicense: mit\nmodel-index:\n- name: a\n---\n# Café\n\n---\nScore: 42\n"
    (source / "README.md").write_text(card, encoding, newline=newline)
    export(source, format="hf", allow_dense=True, output_dir=tmp_path / "hf")
    assert (tmp_path / "hf/README.md").read_bytes() == (source / "README.md").read_bytes()
    prune(tmp_path / "hf", method="magnitude", output_dir=tmp_path / "pruned")
    _, settings, text = (tmp_path / "pruned/README.md").read_text("utf-8").split("---\n", 2)
    assert settings == "license: mit\ndense-model-index:\n- name: a\n"
    assert text.startswith("> **The weights of this model are pruned**") and text.endswith(card[-23:])
