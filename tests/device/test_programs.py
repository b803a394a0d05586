"""The commands and the example scripts on the device."""

import contextlib
import io
import json
import os
import signal
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import distributed
from paddlenlp.trainer import TrainerCallback

from paddlenlp_asp import compress, create_mask, load_pretrained
from paddlenlp_asp.cli import main
from paddlenlp_asp.pruning.calibration.pipeline import calibrate
from paddlenlp_asp.runtime.patching import replaced, wrapped
from paddlenlp_asp.workflows.recover.run import Recovery
from tests.device import shipped, simulator
from tests.device.ranks import on_devices
from tests.examples.test_finetune_bert import settings, write_data  # noqa: F401
from tests.ranks import RankError
from tests.support import assert_same, is_2_4, linears, run_example, weights
from tests.workflows.support import build, save
from tests.workflows.test_recover import assert_only_kept_weights_changed, twins

pytestmark = pytest.mark.device


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([str(word) for word in words]) == 0
    return printed.getvalue()


def command_on_the_device(*words):
    simulator.counters().reset()
    printed = command(*words)
    assert simulator.counters().peak > simulator.counters().live
    return printed


@pytest.mark.parametrize(
    ("method", "dtype"), [("wanda", "float32"), ("sparsegpt", "float16"), ("reconstruct", "bfloat16")]
)
@pytest.mark.exhaustive(cases="wanda.*")
def test_prune_and_eval_give_what_a_cpu_does(method, dtype, tmp_path):
    dense = save(build("LlamaForCausalLM", vocab_size=320), tmp_path / "dense", pruned=False, tokenizer=True)
    text, losses = tmp_path / "corpus.txt", []
    for place, options in {"cpu": [], "device": ["--dtype", dtype]}.items():
        pruning = ["prune", dense, "--method", method, "--calibration_file", text, "--num_samples", 8]
        for words in (
            [*pruning, "--output_dir", tmp_path / place, *options],
            ["eval", tmp_path / place, "--text_file", text, "--json", *options],
        ):
            printed = command(*words) if place == "cpu" else on_devices(1, command_on_the_device, *words)[0]
        losses.append(json.loads(printed)["loss"])
    assert losses[1] == pytest.approx(losses[0], abs=1e-4 if dtype == "float32" else 0.05)
    on_devices(1, command, "export", tmp_path / "device", "--format", "hf", "--output_dir", tmp_path / "hf")
    command("verify", tmp_path / "hf")


def peak_of(*words):
    """The peak from the first block on. Before that, the model writes, which takes the room that there is."""

    def from_here(*args):
        simulator.counters().reset()
        calibrate(*args)

    with mock.patch("paddlenlp_asp.pruning.prune.calibrate", from_here):
        command(*words)
    return simulator.counters().peak


@pytest.mark.parametrize("method", ["sparsegpt", "reconstruct"])
@pytest.mark.exhaustive(cases="sparsegpt")
def test_the_peak_of_prune_does_not_grow_with_the_blocks(method, tmp_path):
    peaks = []
    for blocks in (2, 5):
        model = build("LlamaForCausalLM", vocab_size=320, num_hidden_layers=blocks).to(dtype="bfloat16")
        dense = save(model, tmp_path / f"dense{blocks}", pruned=False, tokenizer=True)
        options = ["--method", method, "--calibration_file", tmp_path / "corpus.txt", "--num_samples", 8]
        peaks += on_devices(1, peak_of, "prune", dense, *options, "--output_dir", tmp_path / str(blocks))
    assert 0 < peaks[1] <= peaks[0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.exhaustive(cases="float32")
def test_recover_and_compare(dtype, tmp_path):
    words = [*twins(tmp_path), "--dtype", dtype, "--sharding", "stage1", "--max_steps", 10]
    assert "After:" in on_devices(2, command, *words)[0]
    assert_only_kept_weights_changed(tmp_path)
    words = ["compare", tmp_path / "dense", tmp_path / "out", "--text_file", tmp_path / "text.txt", "--json"]
    on_device = json.loads(on_devices(1, command_on_the_device, *words, "--layers")[0])
    assert on_device["cosine"] == pytest.approx(json.loads(command(*words))["cosine"], abs=1e-5)


def compare_within(capacity, *words):
    simulator.counters().capacity = capacity
    simulator.counters().reset()
    return json.loads(command("compare", *words, "--json"))["kl"], simulator.counters().peak


def test_compare_keeps_the_weights_on_the_device_only_if_they_fit(tmp_path):
    for name in ("dense", "sparse"):
        model = build("LlamaForCausalLM", vocab_size=320, hidden_size=256, num_hidden_layers=6)
        save(model, tmp_path / name, pruned=name == "sparse", tokenizer=True)
    size = 2 * sum(weight.nbytes for weight in weights(model).values())
    words = [tmp_path / "dense", tmp_path / "sparse", "--text_file", tmp_path / "corpus.txt"]
    words += ["--num_samples", 2, "--max_seq_length", 8]
    kl, peak = on_devices(1, compare_within, 0, *words)[0]
    assert kl > 0 and peak > size
    assert on_devices(1, compare_within, size - 1, *words)[0][0] == kl


@pytest.mark.exhaustive
def test_a_classifier_recovers_by_its_blocks_in_half_precision(tmp_path):
    words = [*twins(tmp_path, "BertForSequenceClassification"), "--dtype", "bfloat16", "--max_steps", 30]
    assert "After:" in on_devices(1, command, *words)[0]
    assert_only_kept_weights_changed(tmp_path)


def test_finetune_bert(settings):  # noqa: F811
    write_data(settings["train_file"], pairs=False)
    flags = settings | {"asp": True, "asp_retrain_length": 0.25, "device": simulator.NAME, "bf16": True}
    assert on_devices(1, run_example, "finetune_bert", **flags)[0]["eval_accuracy"] == 1
    command("verify", settings["output_dir"])


class KillRank1(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3 and distributed.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("family", shipped.MODELS)
@pytest.mark.exhaustive(cases="qwen2")
def test_a_shipped_config_fits_is_killed_resumes_and_verifies(family, tmp_path):
    """With one block, on two devices of half the capacity."""

    def run(**flags):
        config = f"{family}/pretrain_argument.json"
        return on_devices(
            2, shipped.run, tmp_path, config, capacity=shipped.CAPACITY // 2, timeout=400, **flags
        )

    shipped.prepare(tmp_path, family, num_hidden_layers=1)
    with pytest.raises(RankError, match="rank 1 died"):
        run(callbacks=[KillRank1])
    costs = run()[0][0]
    assert len(costs["step"]) == 1 and "prune" not in costs
    assert "2:4" in command("verify", tmp_path / "out")
    dense, saved, final = (
        linears(weights(load_pretrained(tmp_path / name)[0])) for name in ("dense", "out/checkpoint-2", "out")
    )
    assert_same(*({name: w != 0 for name, w in state.items()} for state in (saved, final)))
    for name, weight in final.items():
        assert is_2_4(weight) and (weight != saved[name]).any(), name
        # Magnitude pruning would have kept the largest.
        assert np.mean((weight != 0) != create_mask(dense[name])) > 0.01, name


def test_a_language_model_writes_on_the_device_and_is_pruned_as_on_the_host(tmp_path):
    dense = save(build("LlamaForCausalLM", vocab_size=320), tmp_path / "dense", pruned=False, tokenizer=True)
    words = ["prune", dense, "--method", "wanda", "--calibration_file", tmp_path / "corpus.txt"]
    words += ["--num_samples", 4, "--output_dir"]
    on_devices(1, command_on_the_device, *words, tmp_path / "device")
    command(*words, tmp_path / "host")
    assert_same(*(weights(load_pretrained(tmp_path / name)[0]) for name in ("device", "host")))


def compressed_within(capacity, dense, output):
    """Returns the sparse share, and the types in which the recoveries have computed."""
    types = []
    properties = SimpleNamespace(total_memory=capacity)

    def note_type(train, self, **kwargs):
        types.append((self.args.bf16, self.args.sharding_parallel_degree))
        return train(self, **kwargs)

    with (
        replaced(paddle.device, "get_device_properties", lambda _: properties),
        wrapped(Recovery, "train", note_type),
    ):
        result = compress(dense, text_file="builtin:pydoc", output_dir=output, num_samples=8, max_steps=4)
    return vars(result).get("sparse_share"), types


def test_compress_recovers_in_bfloat16_with_sharding_where_float32_would_not_fit(tmp_path):
    model = build("LlamaForCausalLM", vocab_size=320)
    dense = save(model, tmp_path / "dense", pruned=False, tokenizer=True)
    capacity = 15 * sum(weight.size for weight in model.parameters())
    first, second = on_devices(2, compressed_within, capacity, dense, tmp_path / "out")
    assert first == (1, [(True, 2)]) and second == (None, [(True, 2)])
