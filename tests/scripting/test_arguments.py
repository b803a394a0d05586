import json
import re
from dataclasses import dataclass

import pytest

from paddlenlp_asp import ASPError, ASPTrainingArguments
from paddlenlp_asp.scripting import parse_arguments


@dataclass
class Extra:
    name: str | None = None
    layers: list[int] | None = None


def parse(tmp_path, text, *flags, suffix=".json", encoding="utf-8"):
    path = tmp_path / f"config{suffix}"
    path.write_bytes(text.encode(encoding))
    return parse_arguments(
        Extra, ASPTrainingArguments, argv=[str(path), "--output_dir", str(tmp_path), *flags]
    )


def test_flags_override_the_file(tmp_path):
    text = json.dumps({"asp": False, "max_steps": 5, "learning_rate": 0.5, "layers": [1, 2]})
    extra, args = parse(
        tmp_path, text, "--asp", "--max_steps=-1", "--asp_exclude", "*a*", "*b*", "--no_skip_memory_metrics"
    )
    assert (args.asp, args.max_steps, args.learning_rate) == (True, -1, 0.5)
    assert (extra.layers, args.asp_exclude, args.skip_memory_metrics) == ([1, 2], ["*a*", "*b*"], False)


JSON = """{"_comment": "é", "name": null, "asp": "true", "max_steps": 1e4,\r
"asp_pattern": "1:4 ", "save_strategy": "no"}"""
YAML = "# é\r\nname: null\r\nasp: yes\r\nmax_steps: 1e4\r\nasp_pattern: 1:4\r\nsave_strategy: no\r\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("text", "suffix"), [(JSON, ".json"), (YAML, ".yaml")])
def test_files_as_people_save_them(text, suffix, encoding, tmp_path):
    extra, args = parse(tmp_path, text, suffix=suffix, encoding=encoding)
    assert (extra.name, args.asp, args.max_steps, args.asp_pattern) == (None, True, 10000, "1:4")
    assert type(args.max_steps) is int
    assert args.save_strategy.value == "no"


def test_lists_for_config_options(tmp_path):
    text = '{"unified_checkpoint": 1, "unified_checkpoint_config": ["async_save", "remove_master_weight"]}'
    assert parse(tmp_path, text)[1].unified_checkpoint_config == ["async_save", "remove_master_weight"]


def test_merge_keys_and_tags(tmp_path):
    text = "_base: &base {seed: 1, asp: true}\n<<: *base\nseed: !!int 2\n"
    _, args = parse(tmp_path, text, suffix=".yaml")
    assert (args.seed, args.asp) == (2, True)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        ('{"learning": 1}', ".json", "Did you mean 'learning_rate'"),
        ('{"max_steps": 1.5}', ".json", "max_steps must be an integer, not '1.5'"),
        ('{"asp": "maybe"}', ".json", "--asp: .*maybe"),
        ('{"save_strategy": "often"}', ".json", "choose from .*steps.*epoch"),
        ('{"name": {}}', ".json", "name must be"),
        ('{"fp16": true, "bf16": true}', ".json", "At most one"),
        ('{"asp": true,}', ".json", "not valid JSON.*line 1"),
        ("[]", ".json", "JSON object"),
        pytest.param('{"name": ' + "[" * 30 + "]" * 30 + "}", ".json", "flat list", id="deep"),
        pytest.param("[" * 10**5, ".json", "not valid JSON", id="deeper"),
        pytest.param(" " * 10**6 + "{}", ".json", "too large", id="large"),
        ("asp: [", ".yml", "not valid YAML"),
        ("asp: !!python/name:os.system", ".yml", "not valid YAML"),
        ("sharding: &a [*a]", ".yml", "flat list"),
        pytest.param("_" + BOMB.replace("\na", "\n_a") + "sharding: *a60", ".yml", "flat list", id="aliases"),
        pytest.param(
            BOMB.replace("[*", "{<<: [*").replace("]\n", "]}\n").replace("[x, x]}", "{x: x}"),
            ".yml",
            "Unknown setting 'a0'",
            id="merge keys",
        ),
        pytest.param(
            f"_a: &a {'x' * 2000}\nsharding: [{'*a,' * 600}]", ".yml", "characters", id="long alias"
        ),
        ('{"asp": true, "seed": 1, "asp": false}', ".json", "sets 'asp' twice"),
        ("asp: true\nasp: false", ".yml", "sets 'asp' twice"),
        ('{"learning_rate": 1e999}', ".json", "must be a number"),
        ('{"name": "a\\u0000"}', ".json", "name must be"),
        ("", ".json", "is empty"),
    ],
)
def test_bad_files(text, suffix, message, tmp_path):
    with pytest.raises(ASPError, match=message):
        parse(tmp_path, text, suffix=suffix)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["nowhere.json"], "No such file: nowhere.json"),
        (["~$config.json"], "No such file"),
        ([], "output_dir is required"),
        (["--seed"], "--seed: expected at least one"),
        (["--seed", "1", "2"], "an integer"),
        (["--asp", "true", "config.json"], "Unexpected 'config.json'"),
        (["--learning-rat=1"], "Unknown setting 'learning_rat'. Did you mean 'learning_rate'"),
    ],
)
def test_bad_command_lines(argv, message):
    with pytest.raises(ASPError, match=message):
        parse_arguments(ASPTrainingArguments, argv=argv)


def test_an_empty_list_is_not_the_default(tmp_path):
    args = parse(
        tmp_path, "asp: on\nasp_exclude: []\nreport_to: []\nsharding: []\nrun_name: ${a", suffix=".yaml"
    )[1]
    assert (args.asp, args.asp_exclude, args.report_to, args.run_name) == (True, [], [], "${a")


def test_flags_as_people_type_them():
    flags = [
        "--output-dir=a-b",
        "--layers",
        "[1,",
        "2]",
        "--max_steps",
        "-1",
        "--skip_data_intervals",
        "3",
        "4",
    ]
    extra, args = parse_arguments(Extra, ASPTrainingArguments, argv=flags)
    assert (args.output_dir, args.max_steps) == ("a-b", -1)
    assert (extra.layers, args.skip_data_intervals) == ([1, 2], [[3, 4]])


def test_the_help_starts_with_the_packages_flags(capsys):
    with pytest.raises(SystemExit):
        parse_arguments(ASPTrainingArguments, argv=["--help"])
    flags = re.findall(r"^  (--\w+)", capsys.readouterr().out, re.M)
    assert flags[:2] == ["--asp", "--asp_pattern"] and "--no_asp" not in flags
