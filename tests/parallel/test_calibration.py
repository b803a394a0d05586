"""Ranks share a calibration, under any layout, and a stopped one goes on."""

import numpy as np
import paddle
import pytest

from paddlenlp_asp import ASPCallback, ASPError, compress, load_pretrained, prune, prune_model, verify
from paddlenlp_asp.pruning.methods.sparsegpt import SparseGPT
from paddlenlp_asp.runtime.patching import wrapped
from tests.examples.test_default_teacher import CHEAP, history
from tests.examples.test_run_finetune import LORA, prepared
from tests.parallel import job
from tests.parallel.checks import PIPELINE, TENSOR, assert_close, one_process
from tests.parallel.test_recipes import RECIPES, assert_near_and_agreed
from tests.pruning.test_gathering import Mixture
from tests.ranks import RankError, on_ranks
from tests.support import assert_same, is_2_4, linears, llama, run_example, trainer_for, weights
from tests.workflows.support import build, classifier, save, sentences


class Stopped(Exception):
    pass


def stopped_then_finished(run):
    """Stop `run` in its second block. Return its result when it runs again, and the blocks that it prunes."""
    blocks = []

    def prune_block(original, *args):
        blocks.append(args)
        if len(blocks) == 2:
            raise Stopped
        return original(*args)

    with wrapped(SparseGPT, "prune_block", prune_block):
        with pytest.raises(Stopped):
            run()
        return run(), len(blocks) - 2


def trained(folder, seed=0):
    model = llama(seed)
    trainer_for(model, folder, [ASPCallback(method="sparsegpt")]).train()
    return weights(model)


def test_a_run_that_is_stopped_while_it_prunes_goes_on_from_its_last_block(tmp_path):
    resumed, blocks = stopped_then_finished(lambda: trained(tmp_path / "stopped"))
    assert blocks == 1
    assert_same(resumed, trained(tmp_path / "whole"))
    assert not list(tmp_path.rglob("*.safetensors"))


def test_the_blocks_of_another_model_are_not_taken(tmp_path):
    seeds = iter([0, 1])
    other, blocks = stopped_then_finished(lambda: trained(tmp_path / "stopped", next(seeds)))
    assert blocks == 2
    assert_same(other, trained(tmp_path / "whole", 1))


def stopped_on_ranks(folder, flags):
    flags = flags | {"asp_method": "sparsegpt"}
    resumed, blocks = stopped_then_finished(lambda: job.train(folder / "stopped", **flags))
    return resumed.weights, blocks, job.train(folder / "whole", **flags).weights


@pytest.mark.slow
@pytest.mark.parametrize("flags", [PIPELINE, TENSOR])
@pytest.mark.exhaustive(cases="flags1")
def test_so_do_ranks(flags, tmp_path):
    for resumed, blocks, whole in on_ranks(2, stopped_on_ranks, tmp_path, flags):
        assert blocks == 1
        assert_same(resumed, whole)


def pruned_mixture(folder, method, pattern):
    job.arguments(folder)
    # The replicas share the batches only in a list of blocks.
    model = paddle.nn.Sequential(Mixture())
    rows = np.float32(np.random.default_rng(0).normal(size=(3, 40, 8)))
    # The second expert has tokens in only one batch, and so on one rank.
    rows[:, :, 0] = -abs(rows[:, :, 0])
    rows[1, :20, 0] *= -1
    prune_model(model, method=method, calibration=list(rows), mask_algo=pattern)
    return weights(model)


def pruned_mixtures(folder):
    cases = [("sparsegpt", "mask_1d"), ("wanda", "mask_2d_greedy")]
    return [pruned_mixture(folder, *case) for case in cases]


@pytest.mark.slow
def test_three_ranks_share_what_does_not_divide_by_three(tmp_path):
    (alone,) = on_ranks(1, pruned_mixtures, tmp_path)
    for together in on_ranks(3, pruned_mixtures, tmp_path):
        for found, expected in zip(together, alone, strict=True):
            assert_close(found, expected)


def prune_and_load(dense, folder, options):
    result = prune(dense, output_dir=folder, **options)
    assert all(map(is_2_4, linears(weights(load_pretrained(folder)[0])).values()))
    # The program can go on to train in any layout.
    assert job.train(folder.with_name("trained"), **TENSOR).tensor_rank == paddle.distributed.get_rank()
    return result


@pytest.mark.slow
def test_prune_under_the_launcher_gives_what_one_process_does(tmp_path):
    dense = save(build("LlamaForCausalLM", vocab_size=320), tmp_path / "dense", pruned=False, tokenizer=True)
    options = {"calibration_file": tmp_path / "corpus.txt", "num_samples": 8}
    alone = prune(dense, output_dir=tmp_path / "alone", **options)
    first, second = on_ranks(2, prune_and_load, dense, tmp_path / "ranks", options)
    assert np.log(first.pruned_perplexity) == pytest.approx(np.log(alone.pruned_perplexity), rel=0.01)
    assert first.kl < 1.1 * alone.kl and not vars(second)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_compress_under_the_launcher_prunes_and_recovers_on_all_ranks(tmp_path):
    dense = save(build("LlamaForCausalLM", vocab_size=320), tmp_path / "dense", pruned=False, tokenizer=True)
    options = {"output_dir": tmp_path / "out", "num_samples": 8, "max_steps": 4}
    first, second = on_ranks(2, compress, dense, **options)
    assert first.sparse_share == 1 and first.attempts[0]["steps"] == 4 and not vars(second)
    assert verify(tmp_path / "out").ok


def test_compress_says_at_its_start_that_a_recovery_cannot_fit(tmp_path, monkeypatch):
    dense = classifier(tmp_path / "dense")
    monkeypatch.setattr("paddlenlp_asp.training.memory.device_bytes", lambda: 10_000)
    with pytest.raises(ASPError, match=r"does not fit.*more GPUs"):
        compress(dense, text_file=sentences(200), output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, TENSOR], ids=["pipeline", "pipeline x tensor"])
@pytest.mark.exhaustive(cases="pipeline x tensor")
def test_lora_under_a_pipeline_saves_its_calibrated_base(layout, tmp_path):
    flags = prepared(tmp_path) | CHEAP | LORA | {"base_recovery_steps": 0, "asp_calibration_samples": 16}
    run_example("run_finetune", **flags)
    ranks = {"pipeline_parallel_degree": 2, "output_dir": tmp_path / "ranks"} | layout
    on_ranks(4 if layout else 2, run_example, "run_finetune", **flags | ranks)
    assert_close(*(weights(load_pretrained(tmp_path / name / "pruned_base")[0]) for name in ("ranks", "out")))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"enable_auto_parallel": True, "per_device_train_batch_size": 2},
        {"enable_auto_parallel": True} | TENSOR,
        {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 4} | PIPELINE,
    ],
)
@pytest.mark.exhaustive(cases="layout[12]")
def test_the_one_flag_gives_a_trained_model_the_same_run_under_each_layout(layout, tmp_path):
    prepared(tmp_path)
    flags = CHEAP | {"model_name_or_path": tmp_path / "dense", "continue_training": True, "asp": True}
    flags |= {"input_dir": "builtin:pydoc", "max_seq_length": 32, "max_steps": 6, "eval_iters": 1}
    flags |= {"per_device_train_batch_size": 4, "report_to": "none", "device": "cpu"}
    run_example("run_pretrain", **flags, output_dir=tmp_path / "alone")
    on_ranks(2, run_example, "run_pretrain", **flags | layout, output_dir=tmp_path / "ranks")
    for key in ("asp_teacher_loss", "asp_task_loss"):
        alone, together = (history(tmp_path / name, key) for name in ("alone", "ranks"))
        assert together == pytest.approx(alone, rel=2e-3) != []


@pytest.mark.slow
@pytest.mark.parametrize("flags", [PIPELINE, TENSOR, TENSOR | {"sequence_parallel": True}])
@pytest.mark.exhaustive(cases="flags2")
def test_heads_with_a_bias_are_rotated_under_each_layout(flags, tmp_path):
    qwen = {"family": "Qwen2", "num_key_value_heads": 2, "pad_token_id": 0}
    recipe = RECIPES["reconstruct"] | {"config": qwen}
    assert_near_and_agreed(
        on_ranks(2, job.train, tmp_path, **recipe | flags), one_process(**recipe), recipe | flags
    )


@pytest.mark.slow
def test_semi_auto_parallel_does_not_go_on_with_a_random_head(tmp_path):
    prepared(tmp_path, build("LlamaForCausalLM", vocab_size=320, tie_word_embeddings=True))
    flags = {
        "model_name_or_path": tmp_path / "dense",
        "continue_training": True,
        "enable_auto_parallel": True,
    }
    flags |= {"input_dir": "builtin:pydoc", "max_seq_length": 16, "output_dir": tmp_path / "out"}
    with pytest.raises(RankError, match="cannot tie this model's head"):
        on_ranks(2, run_example, "run_pretrain", **flags)
