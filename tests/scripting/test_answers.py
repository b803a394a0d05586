"""Chats as people have them give the right samples, and whatever a sample or its loss lacks is said."""

import copy
import csv
import json
import random
import re

import pytest

from paddlenlp_asp import ASPError, load_pretrained
from paddlenlp_asp.data.text import Text
from paddlenlp_asp.models.extras import extras_of
from paddlenlp_asp.scripting.answers import encode_chats, learn_to_stop
from paddlenlp_asp.tasks import task_of
from paddlenlp_asp.tasks.sample_maker import SampleMaker
from tests.workflows.support import TEMPLATE, build, save

WITH_TOOLS = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}] {{ m.content or '' }}{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
QUESTION = {"role": "user", "content": "Which way?"}
ANSWER = {"role": "assistant", "content": "North."}
CALL = {"id": "c1", "type": "function", "function": {"name": "move", "arguments": '{"to":"北"}'}}
CALLING = {"role": "assistant", "content": None, "tool_calls": [CALL]}


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    model = build("LlamaForCausalLM", vocab_size=320, max_position_embeddings=1024)
    return load_pretrained(save(model, tmp_path_factory.mktemp("answers") / "model", tokenizer=True))


@pytest.fixture
def read(loaded, log):
    """Returns the text of all samples, the text in their loss, and the warnings."""
    tokenizer = loaded[1]

    def run(source, template=TEMPLATE, length=1024):
        log.clear()
        tokenizer.init_chat_template(template)
        samples = encode_chats(Text(source), SampleMaker(task_of(*loaded), length), length)
        shown = learned = ""
        for one in samples:
            shown += tokenizer.decode([*one["input_ids"].tolist(), max(int(one["labels"][-1]), 0)])
            learned += tokenizer.decode(one["labels"][one["labels"] >= 0].tolist())
        return squeezed(shown), squeezed(learned), log.messages

    return run


def squeezed(text):
    return "".join(text.split())


def test_an_answer_of_weight_zero_is_seen_and_not_learned(read):
    bad = {"role": "assistant", "content": "South.", "weight": 0}
    shown, learned, warnings = read([{"messages": [QUESTION, bad, QUESTION, ANSWER | {"weight": 1}]}])
    assert "South." in shown and learned == "North.</s>" and not warnings


def test_alpacas_layout_is_read_from_csv_and_beside_its_own_text(read, tmp_path):
    row = {"instruction": "Add.", "input": "1, 2", "output": "3", "history": '[["Hi", "Yes?"]]', "text": "x"}
    with open(tmp_path / "alpaca.csv", "w", newline="") as file:
        csv.writer(file).writerows([map(str.title, row), row.values()])
    shown, learned, warnings = read(tmp_path / "alpaca.csv")
    assert shown == "[user]Hi</s>[assistant]Yes?</s>[user]Add.1,2</s>[assistant]3</s>"
    assert learned == "Yes?</s>3</s>" and not warnings


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        ("{% if m.content is none %}(null){% else %}{{ m.content }}{% endif %}", "(null)"),
        ("{{ m.content }}", ""),
        ("{{ '' + m.content }}", ""),
    ],
)
@pytest.mark.parametrize("arguments", ["{{ it | tojson }}", "{{ it }}", "{{ ' ' + it + ' ' }}"])
def test_a_null_content_and_arguments_reach_each_kind_of_template_as_it_needs_them(
    content, wanted, arguments, read
):
    template = WITH_TOOLS.replace("{{ m.content or '' }}", content).replace(
        "{{ call.function.arguments | tojson }}", "{% set it = call.function.arguments %}" + arguments
    )
    _, learned, warnings = read([{"messages": [QUESTION, CALLING], "tools": "null"}], template)
    assert learned == wanted + 'move{"to":"北"}</s>' and not warnings


THINKING = {"role": "assistant", "content": "<think>\nUp is north.\n</think>\n\nNorth."}
NO_REASONING = "m.content.split('</think>')[-1]"


@pytest.mark.parametrize(
    ("chat", "template", "said"),
    [
        ([QUESTION, THINKING], TEMPLATE.replace("m.content", NO_REASONING), "loss .* assistant's 'content'"),
        ([QUESTION, ANSWER | {"reasoning_content": "Up."}], TEMPLATE, "loss .* 'reasoning_content'"),
        ([QUESTION, CALLING], TEMPLATE, "loss .* 'tool_calls'"),
        ([QUESTION, ANSWER | {"train": False}], TEMPLATE, "loss .* 'train'"),
        ([QUESTION, {"role": "Guide", "content": "Left."}, QUESTION, ANSWER], TEMPLATE, "loss .* guide's"),
        ([{"role": "assistant", "content": "Hello."}, QUESTION, ANSWER], TEMPLATE, "loss .* assistant's"),
        ([QUESTION | {"weight": 1}, ANSWER], TEMPLATE, "loss .* user's"),
        ([QUESTION, ANSWER, {"role": "user", "content": "Thanks."}], TEMPLATE, "sample .* user's"),
        (
            [{"role": "system", "content": "Be brief."}, QUESTION, ANSWER],
            TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
            "sample .* system's 'content'",
        ),
    ],
)
def test_what_a_chat_loses_is_said_once_with_its_place(chat, template, said, read):
    (warning,) = read([{"messages": [QUESTION, ANSWER]}, *[{"messages": chat}] * 3], template)[2]
    assert re.search(f"In 3 of the chats, with this template, the {said}.* first is Item 2 of", warning)


def test_a_template_may_trim_escape_and_rewrite_earlier_answers_without_a_warning(read):
    """This is how Qwen3's treats reasoning, and Llama 3.1's the result of a tool."""
    content = f"m.content | tojson if m.role == 'tool' else m.content if loop.last else {NO_REASONING} | trim"
    template = TEMPLATE.replace("m.content", content).replace("[assistant] {%", "[assistant] <think>\n{%")
    result = {"role": "tool", "content": '{"path": "C:\\new"}\nnext', "tool_call_id": "c1"}
    second = {"role": "assistant", "content": "<think>\nIt is there.</think>Done."}
    _, learned, warnings = read([{"messages": [QUESTION, THINKING, result, second]}], template)
    assert "Upisnorth." in learned and "Itisthere." in learned and not warnings


def test_a_cut_is_said(read):
    chats = [{"src": "A", "tgt": "two"}, {"src": "A", "tgt": "two " * 99}, {"src": "A " * 99, "tgt": "two"}]
    (warning,) = read(chats, length=48)[2]
    assert "In 2 of the chats, src_length or max_length cuts" in warning


def test_paddlenlps_own_template_learns_the_answers_and_names_the_system_message(read):
    template = {"conversation": ["Q {{user}} A", "{{bot}}</s>"], "query": "Q {{query}} A"}
    chat = {"system": "Be brief.", "src": ["Where?", "Why?"], "tgt": ["North.", "Cold."]}
    shown, learned, (warning,) = read([chat], template)
    assert shown == "QWhere?ANorth.</s>QWhy?ACold.</s>" and learned == "North.</s>Cold.</s>"
    assert "system's 'content'" in warning


def test_plain_text_is_no_chat(read, tmp_path):
    (tmp_path / "notes.txt").write_text("Some notes on the way north.")
    with pytest.raises(ASPError, match="holds no chats"):
        read(tmp_path / "notes.txt")


@pytest.mark.parametrize(("end", "is_said"), [("</s>", False), (" ###", True)])
def test_an_end_that_is_known_or_is_plain_text_adds_no_stop_token(end, is_said, loaded, log):
    model, tokenizer = loaded
    tokenizer.init_chat_template(TEMPLATE.replace("{{ eos_token }}", end))
    before = dict(extras_of(model).generation)
    maker = SampleMaker(task_of(*loaded), 64)
    learn_to_stop(model, tokenizer, encode_chats(Text([{"messages": [QUESTION, ANSWER]}]), maker, 64))
    assert extras_of(model).generation == before and ("may not stop" in log.text) == is_said


def random_chat(rng):
    """Return a row in a random layout, its text by `WITH_TOOLS`, and the part of that to learn.

    Each text that a user would give is a code such as `x12y`, which stands only once.
    """
    codes = (f"x{number}y" for number in rng.sample(range(1000), 40))
    role_key, content_key, column = rng.choice(
        [("role", "content", "messages"), ("from", "value", "conversations")]
    )
    messages = []
    row = {}
    shown = learned = ""

    def maybe_text(value):
        return rng.choice([value, json.dumps(value)])

    def add(spellings, content, **more):
        role = rng.choice([str.lower, str.title, str.upper, " {} ".format])(rng.choice(spellings))
        messages.append({role_key: role, content_key: content} | more)

    if rng.random() < 0.5:
        tool = {"type": "function", "function": {"name": next(codes)}}
        row["tools"] = maybe_text([maybe_text(tool)])
        shown += json.dumps(tool)
    if rng.random() < 0.5:
        system = next(codes)
        shown += f"[system]{system}</s>"
        if rng.random() < 0.5:
            row["system"] = system
        else:
            add(["system", "developer"], system)
    for turns_left in reversed(range(rng.randint(1, 3))):
        question = next(codes)
        add(["user", "human"], rng.choice([question, [{"type": "text", "text": question}]]), name=None)
        shown += f"[user]{question}</s>"
        if rng.random() < 0.5:
            name, arguments, result = next(codes), {"to": next(codes)}, next(codes)
            function = {"name": name, "arguments": maybe_text(arguments)}
            if rng.random() < 0.5:
                add(["function_call"], json.dumps(function))
            else:
                add(["assistant"], None, tool_calls=[rng.choice([function, CALL | {"function": function}])])
            add(["tool", "observation"], result)
            learned += f"{name}{json.dumps(arguments)}</s>"
            shown += f"[assistant]{name}{json.dumps(arguments)}</s>[tool]{result}</s>"
        answer = rng.choice(["", f"<think>{next(codes)}</think>"]) + next(codes)
        weight = rng.choice([None, 1, 1.0, 0, 0.0] if turns_left else [None, 1])
        add(["assistant", "gpt", "model"], answer, weight=weight)
        shown += f"[assistant]{answer}</s>"
        if weight != 0:
            learned += f"{answer}</s>"
    return row | {column: maybe_text(messages)}, squeezed(shown), squeezed(learned)


FAULTS = [
    ("m.content or ''", "(m.content or '').split('</think>')[-1]"),
    ("m.content or ''", "(m.content or '')[:12]"),
    ("in messages", "in messages if m.role != 'system'"),
    ("in messages", "in messages if m.role != 'tool'"),
    ("in messages", "in messages[-3:]"),
    ("tools or []", "[]"),
    ("call.function.arguments", "{}"),
]


@pytest.mark.parametrize("seed", range(4))
def test_any_spelling_gives_the_same_sample_and_a_warning_means_a_loss(seed, read):
    rng = random.Random(seed)
    outcomes = set()
    for _ in range(25):
        row, shown, learned = random_chat(rng)
        given = copy.deepcopy(row)
        assert read([row], WITH_TOOLS) == (shown, learned, []) and row == given
        found_shown, found_learned, warnings = read([row], WITH_TOOLS.replace(*rng.choice(FAULTS)))
        is_whole = all(
            code in found
            for wanted, found in [(shown, found_shown), (learned, found_learned)]
            for code in re.findall(r"x\d+y", wanted)
        )
        assert is_whole == (not warnings), row
        outcomes.add(is_whole)
    assert outcomes == {True, False}
