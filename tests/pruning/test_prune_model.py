import copy

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.incubate.nn import FusedLinear
from paddlenlp import transformers

from paddlenlp_asp import ASPError, check_sparsity, prune_model
from paddlenlp_asp.pruning.mask_state import mask_of
from tests.support import SIZES, assert_same, bert, is_2_4, linears, llama, weights


def gpt():
    return transformers.GPTForCausalLM(transformers.GPTConfig(**SIZES))


def masked_bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))


def fused_llama():
    return llama(fuse_attention_qkv=True, fuse_attention_ffn=True, tie_word_embeddings=True)


@pytest.mark.parametrize("build", [llama, fused_llama, bert, masked_bert, gpt])
def test_prunes_the_blocks_and_nothing_else(build):
    model = build()
    before = weights(model)
    report = prune_model(model)
    after = weights(model)
    assert report.pruned == list(linears(before))
    for name in before:
        if name in report.pruned:
            assert is_2_4(after[name])
            np.testing.assert_array_equal(after[name], before[name] * (after[name] != 0))
        else:
            np.testing.assert_array_equal(after[name], before[name])


def test_report_gives_reasons_in_a_short_table(log):
    report = prune_model(bert(num_hidden_layers=12, intermediate_size=18), exclude="*.1.self_attn.q_proj.*")
    assert report.skipped["bert.embeddings.word_embeddings.weight"] == "embedding"
    assert report.skipped["bert.pooler.dense.weight"] == "pooler"
    assert report.skipped["classifier.weight"] == "task head"
    assert report.skipped["bert.encoder.layers.3.linear2.weight"] == "input size 18 is not a multiple of 4"
    assert report.skipped["bert.encoder.layers.1.self_attn.q_proj.weight"].startswith("excluded by")
    assert "bert.encoder.layers.11.self_attn.q_proj.weight" in report.pruned
    assert len(str(report).splitlines()) == 14
    assert str(report) in log.text


def test_include_adds_and_exclude_wins():
    model = llama()
    report = prune_model(model, include=["lm_head.*", "*embed*", "*q_proj*"], exclude="*q_proj*, *k_proj*")
    state = weights(model)
    assert is_2_4(state["lm_head.weight"])
    assert is_2_4(state["llama.embed_tokens.weight"].T)
    assert len(report.pruned) == 12
    assert len(report.skipped) == 4


def test_layer_types_and_their_reduction_axes(code_path):
    model = nn.LayerDict(
        {
            "conv": nn.Conv2D(8, 3, 3),
            "stem": nn.Conv2D(3, 8, 3),
            "up": nn.Conv2DTranspose(8, 3, 2),
            "fused": FusedLinear(8, 3),
            "flipped": FusedLinear(8, 3, transpose_weight=True),
            "named": nn.Linear(
                8, 3, weight_attr=paddle.ParamAttr(name=paddle.utils.unique_name.generate("x"))
            ),
            "rnn": nn.GRUCell(4, 4),
            "a": nn.Linear(4, 4),
            "b": nn.Linear(4, 4),
        }
    )
    model["b"].weight = model["a"].weight
    report = prune_model(model)
    state = weights(model)
    for name, axis in {"conv": 1, "up": 0, "fused": 0, "flipped": 1, "named": 0}.items():
        assert is_2_4(np.moveaxis(state[f"{name}.weight"], axis, 0).reshape(8, -1)), name
    assert report.skipped == {
        "stem.weight": "input size 3 is not a multiple of 4",
        "rnn.weight_ih": "not a Linear or convolution weight",
        "rnn.weight_hh": "not a Linear or convolution weight",
        "a.weight": "tied weight",
    }


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("algo", ["mask_1d", "mask_2d_greedy", "mask_2d_best"])
def test_pruning_twice_changes_nothing(dtype, algo, code_path):
    model = llama()
    model.to(dtype=dtype)
    prune_model(model, mask_algo=algo)
    once = weights(model)
    assert all(check_sparsity(w, mask_algo=algo) for w in linears(once).values())
    prune_model(model, mask_algo=algo)
    assert_same(weights(model), once)


def test_a_mask_costs_one_byte_a_weight_and_is_not_saved():
    model = llama()
    keys = list(model.state_dict())
    report = prune_model(model)
    assert list(model.state_dict()) == keys
    for name in report.pruned:
        weight = model.state_dict()[name]
        assert (mask_of(weight).keep.dtype, mask_of(weight).keep.size) == (paddle.bool, weight.size)
    assert_same(weights(copy.deepcopy(model)), weights(model))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pattern": "two of four"}, "Unknown pattern"),
        ({"patern": "2:4"}, "Did you mean 'pattern'"),
        ({"method": "luck"}, "Unknown method"),
        ({"exclude": ["*.poler.*"]}, r"'\*.poler.\*' matches no weight"),
        ({"include": "lm_head"}, r"Did you mean '\*lm_head\*'"),
        ({"exclude": [3]}, "takes globs"),
        ({"exclude": "*"}, "nothing to prune"),
        ({"pattern": "2:7"}, "nothing to prune.*multiple of 7"),
        ({"start_step": 3}, "no start_step"),
    ],
)
def test_bad_settings_change_nothing(settings, message):
    model = llama()
    before = weights(model)
    with pytest.raises(ASPError, match=message):
        prune_model(model, **settings)
    assert_same(weights(model), before)


def test_nan_in_the_last_weight_changes_nothing():
    model = llama()
    with paddle.no_grad():
        model.llama.layers[1].mlp.down_proj.weight[5, 5] = float("nan")
    before = weights(model)
    with pytest.raises(ASPError, match=r"NaN .* llama\.layers\.1\.mlp\.down_proj\.weight"):
        prune_model(model)
    assert_same(weights(model), before)


def test_things_with_nothing_to_prune():
    with pytest.raises(ASPError, match="no Linear"):
        prune_model(nn.LayerNorm(4))
    with pytest.raises(ASPError, match="not str"):
        prune_model("bert")
