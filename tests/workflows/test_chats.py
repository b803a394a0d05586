import pyarrow
import pyarrow.parquet
import pytest

from paddlenlp_asp import load_pretrained
from paddlenlp_asp.errors import warn_once
from tests.workflows.support import assert_rejected, chat_model, run, samples_of, succeed, write_lines

MESSAGES = [{"role": "user", "content": "A model?"}, {"role": "assistant", "content": "稀疏 weights."}]
PAIR = {"src": "A model?", "tgt": "稀疏 weights."}
RENDERED = "[user] A model?</s>[assistant] 稀疏 weights.</s>"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat") / "dense", pruned=False)


def ids_of(path, folder):
    tokenizer, samples = load_pretrained(folder)[1], samples_of(path, folder).take(None)
    return [sample["input_ids"].tolist() for sample in samples], tokenizer


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"messages": MESSAGES}, RENDERED),
        (PAIR, RENDERED),
        (
            {"messages": [one | {"content": [{"type": "text", "text": one["content"]}]} for one in MESSAGES]},
            RENDERED,
        ),
        (
            {
                "conversations": [
                    {"from": "human", "value": "A model?"},
                    {"from": "gpt", "value": PAIR["tgt"]},
                ]
            },
            RENDERED,
        ),
        ({"instruction": PAIR["src"], "input": "", "output": PAIR["tgt"]}, RENDERED),
        ({name: [text] * 2 for name, text in PAIR.items()}, RENDERED * 2),
        (PAIR | {"system": "{{ 1 + 1 }}"}, "[system] {{ 1 + 1 }}</s>" + RENDERED),
    ],
)
@pytest.mark.parametrize("name", ["chats.jsonl", "train.json", "chats.txt", "chats.parquet"])
def test_a_chat_is_one_sample_in_the_models_template(record, text, name, dense, tmp_path):
    if name.endswith("parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record] * 2), tmp_path / name)
    else:
        write_lines(tmp_path / name, [record] * 2)
    found, tokenizer = ids_of(tmp_path / name, dense)
    assert found == [tokenizer(text, add_special_tokens=False)["input_ids"]] * 2


def test_the_commands_read_chats(dense, tmp_path, capsys):
    chats, pruned = (
        write_lines(tmp_path / "chats.jsonl", [{"messages": MESSAGES}, PAIR] * 6),
        tmp_path / "pruned",
    )
    assert (
        "held-out" in succeed(capsys, "prune", dense, "--calibration_file", chats, "--output_dir", pruned).out
    )
    words = ["--teacher", dense, "--train_file", chats, "--max_steps", 5, "--output_dir", tmp_path / "out"]
    assert "After:" in succeed(capsys, "recover", pruned, *words).out
    result = succeed(capsys, "compare", dense, tmp_path / "out", "--text_file", chats, "--json").json()
    assert result["samples"] == 12 and result["continuations"][0]["prompt"].endswith("?")
    assert succeed(capsys, "eval", pruned, "--text_file", chats, "--json").json()["tokens"] > 100


@pytest.mark.parametrize("command", ["eval", "compare"])
def test_a_command_says_what_the_template_leaves_out(command, dense, tmp_path, capsys, log):
    warn_once.cache_clear()
    chats = [{"messages": [MESSAGES[0] | {"name": "Jacqueline"}, MESSAGES[1]], "source": "web"}] * 4
    models = [dense] * (2 if command == "compare" else 1)
    done = succeed(capsys, command, *models, "--text_file", write_lines(tmp_path / "chats.jsonl", chats))
    assert log.text.count("the sample lacks all or part of the user's 'name'") == 1
    assert "'content'" not in log.text and 'The column "source"' in done.err


def test_without_a_template_only_a_pair_can_be_read(tmp_path, capsys):
    (plain := chat_model(tmp_path / "plain", pruned=False)).joinpath("chat_template.jinja").unlink()
    (found,), tokenizer = ids_of(write_lines(tmp_path / "pair.jsonl", [PAIR]), plain)
    answer = tokenizer(PAIR["tgt"], add_special_tokens=False)["input_ids"]
    assert found == [*tokenizer(PAIR["src"])["input_ids"], *answer, tokenizer.eos_token_id]
    chats = write_lines(tmp_path / "chats.jsonl", [{"messages": MESSAGES}])
    assert_rejected(run(capsys, "eval", plain, "--text_file", chats), "has no chat template")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": "hello"}, 'Line 2 of {}: "messages" must hold JSON objects'),
        ({"messages": [{"speaker": "human", "value": "hello"}]}, '"role" and "content"'),
        ({"messages": [{"role": "assistant", "content": None}]}, '"role" and "content"'),
        ({"messages": [MESSAGES[0], MESSAGES[1] | {"weight": 0.5}]}, "the number 0 or 1"),
        ({"messages": [MESSAGES[0], MESSAGES[1] | {"weight": "0"}]}, "the number 0 or 1"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "a message that is not text"),
        ({"messages": MESSAGES, "tools": "move(to)"}, '"tools" must hold JSON objects'),
        (
            {"messages": [{"role": "gpt", "tool_calls": [{"name": "f", "arguments": "[1"}]}]},
            '"arguments" must hold',
        ),
        ({"src": ["a", "b"], "tgt": ["c"]}, "lists of as many texts"),
        ({"src": "a", "tgt": None}, '"src" with "tgt"'),
        ({"instruction": "a", "output": "b", "history": ["one", "three"]}, '"history" lists pairs'),
        ({"prompt": "a"}, 'Line 2 of {}: a chat needs "messages"'),
    ],
)
def test_a_bad_chat_is_named(record, message, dense, tmp_path, capsys):
    chats = write_lines(tmp_path / "chats.jsonl", [PAIR, record])
    assert_rejected(run(capsys, "eval", dense, "--text_file", chats), message.format(chats))


def test_a_template_that_fails_or_does_not_compile(tmp_path, capsys, log):
    folder, chats = chat_model(tmp_path / "model"), write_lines(tmp_path / "chats.jsonl", [PAIR])
    (folder / "chat_template.jinja").write_text("{{ raise_exception('Roles must alternate') }}")
    assert_rejected(run(capsys, "eval", folder, "--text_file", chats), "chat template: Roles must alternate")
    (folder / "chat_template.jinja").write_text("{% unknown %}")
    succeed(capsys, "export", folder, "--format", "hf", "--output_dir", tmp_path / "hf")
    assert (
        "does not compile" in log.text
        and (tmp_path / "hf/chat_template.jinja").read_text() == "{% unknown %}"
    )
    assert_rejected(run(capsys, "eval", folder, "--text_file", chats), "template does not compile")


def test_a_template_has_the_tags_and_filters_of_transformers(tmp_path):
    template = (
        "{% for m in messages %}{%- generation %}{{ m | tojson }}{% endgeneration -%} {% break %}{% endfor %}"
    )
    (chat_model(tmp_path / "model") / "chat_template.jinja").write_text(template)
    tokenizer = load_pretrained(tmp_path / "model")[1]
    found = tokenizer.apply_chat_template([{"role": "user", "content": "it's 天"}] * 2, tokenize=False)
    assert found == """{"role": "user", "content": "it's 天"}"""
    tokenizer.save_pretrained(str(tmp_path / "saved"))
    assert type(tokenizer).from_pretrained(str(tmp_path / "saved"))
