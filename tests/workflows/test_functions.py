"""The commands as Python functions."""

import inspect
import json
import logging
import pickle
import random
import re
import signal
import warnings
from importlib.util import find_spec

import numpy as np
import paddle
import pytest

from paddlenlp_asp import ASPError, compare, evaluate, export, prune, recover, verify
from tests.ranks import on_ranks
from tests.workflows.support import WORDS, build, run, save

SENTENCES = [" ".join(row) for row in np.random.default_rng(0).choice(WORDS[5:], (400, 6))]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("functions") / "dense"
    return save(build("BertForSequenceClassification"), folder, pruned=False, tokenizer=True)


def state():
    loggers = logging.root, logging.getLogger("PaddleNLP")
    return (
        [(one.level, one.disabled, [(h, list(h.filters)) for h in one.handlers]) for one in loggers],
        logging.root.manager.disable,
        [signal.getsignal(number) for number in signal.valid_signals()],
        (paddle.get_default_dtype(), paddle.in_dynamic_mode(), paddle.is_grad_enabled()),
        (paddle.get_flags("FLAGS_use_stride_kernel"), paddle.base.core.get_cublas_switch()),
        (random.getstate(), np.random.get_state()[1].tobytes(), list(warnings.filters)),
    )


def five_steps(dense, folder, dtypes):
    """For each default dtype, return the files and the scores of the whole workflow."""
    outcomes = []
    for dtype in dtypes:
        paddle.set_default_dtype(dtype)
        before, (pruned, recovered, int8) = state(), (folder / dtype / name for name in "abc")
        prune(dense, calibration_file=SENTENCES, output_dir=pruned)
        result = recover(pruned, teacher=dense, train_file=SENTENCES, max_steps=8, output_dir=recovered)
        scores = compare(dense, recovered, text_file=SENTENCES)
        export(recovered, format="onnx", quantize="int8", calibration_file=SENTENCES, output_dir=int8)
        with pytest.raises(ASPError, match="causal language model"):
            evaluate(dense, text_file=SENTENCES)
        assert result.improved and result.kl < result.before["kl"] and verify(int8).ok
        assert state() == before
        files = pruned / "model.safetensors", recovered / "model.safetensors", int8 / "model.onnx"
        outcomes.append([scores, *(file.read_bytes() for file in files)])
    return outcomes


def test_calls_leave_the_process_as_it_was_and_do_not_depend_on_it(dense, tmp_path):
    first, second = on_ranks(1, five_steps, dense, tmp_path, ["float32", "float64"])[0]
    assert first == second


def test_a_result_prints_as_its_command_and_has_the_keys_of_its_json(dense, tmp_path, capsys):
    (text := tmp_path / "text.csv").write_text("\n".join(["a,b", *(f"{one},{one} ." for one in SENTENCES)]))
    prune(dense, method="magnitude", output_dir=(pruned := tmp_path / "pruned"), exclude="*.0.linear1.*")
    results = {
        ("compare", dense, pruned, "--text_file", text, "--text_columns", "a"): compare(
            dense, pruned, text_file=SENTENCES
        ),
        ("verify", pruned): verify(pruned),
        ("verify", dense): verify(dense),
    }
    assert not capsys.readouterr().out and not verify(dense).ok
    for words, result in results.items():
        assert run(capsys, *words).out == f"{pickle.loads(pickle.dumps(result))}\n"
        assert run(capsys, *words, "--json").json() == json.loads(json.dumps(vars(result)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_samples": 0}, "an integer above 0"),
        ({"num_samples": "many"}, "an integer above 0"),
        ({"dtype": "int4"}, "Unknown dtype"),
        ({"format": "onnx"}, "Unknown format"),
        ({"text_columns": "txt"}, "Did you mean 'text'"),
        ({"calibration_file": "gone.csv"}, "No such file"),
    ],
)
def test_a_mistake_raises_and_leaves_nothing(options, message, dense, tmp_path):
    with pytest.raises(ASPError, match=message):
        prune(dense, output_dir=tmp_path / "out", **{"calibration_file": SENTENCES} | options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("function", [prune, recover, compare, evaluate, export, verify])
def test_each_argument_is_typed_and_documented(function):
    arguments, _, returns = inspect.getdoc(function).partition("Args:")[2].partition("Returns:")
    assert returns and re.findall(r"^    (\w+): ", arguments, re.M) == list(
        inspect.signature(function).parameters
    )
    assert function.__annotations__.keys() >= inspect.signature(function).parameters.keys()
    assert find_spec(f"paddlenlp_asp.{function.__name__}") is None


def test_the_next_step_reads_the_text_as_prune_did(dense, tmp_path):
    (table := tmp_path / "a.csv").write_text("\n".join(["text,my body", *(f"a,{one}" for one in SENTENCES)]))
    options = {"method": "wanda", "calibration_file": table, "text_columns": "my body", "max_seq_length": 9}
    assert str(prune(dense, output_dir=tmp_path / "out", **options)).endswith(
        "--text_columns 'my body' --max_seq_length 9"
    )
    with pytest.raises(ASPError, match=r"Cannot use .*a\.csv"):
        prune(dense, output_dir=table / "out", **options)
