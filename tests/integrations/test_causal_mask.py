import copy
import os

import numpy as np
import paddle
import pytest
from paddlenlp.transformers import Qwen2Config, Qwen2ForCausalLM

from paddlenlp_asp import ASPError, ASPTrainer, ASPTrainingArguments
from tests.support import SIZES, Tokens, assert_same, bert, llama, trainer_for, weights

ASP = (ASPTrainer, ASPTrainingArguments)
IDS = paddle.to_tensor(Tokens(2).ids[:, :6])
DOCUMENT = np.array([0, 0, 0, 1, 1, 1])
MASKS = {
    "none": None,
    "unpadded": np.ones((2, 6), "int64"),
    "right": np.array([[1] * 6, [1, 1, 1, 1, 0, 0]]),
    "left": np.array([[1] * 6, [0, 0, 1, 1, 1, 1]]),
    "hole": np.array([[1] * 6, [1, 0, 1, 1, 0, 0]]),
    "packed": np.stack([np.tril(DOCUMENT[:, None] == DOCUMENT)] * 2),
}


def qwen2():
    paddle.seed(0)
    return Qwen2ForCausalLM(Qwen2Config(**SIZES, num_key_value_heads=1, initializer_range=0.2))


def flagged(model, folder):
    return trainer_for(model, folder, classes=ASP, use_casual_mask=True).model


def logits(model, kind):
    mask = MASKS[kind]
    result = model(IDS, attention_mask=None if mask is None else paddle.to_tensor(mask))[0].numpy()
    return result[mask == 1] if mask is not None and mask.ndim == 2 else result


@pytest.mark.parametrize("build", [llama, qwen2])
@pytest.mark.parametrize("kind", MASKS)
def test_same_logits_and_no_mask_where_none_is_needed(build, kind, tmp_path):
    expected = logits(build(), kind)
    model, built = copy.deepcopy(flagged(build(), tmp_path)), []
    prepare = model.base_model._prepare_decoder_attention_mask
    model.base_model._prepare_decoder_attention_mask = lambda *args: built.append(1) or prepare(*args)
    np.testing.assert_allclose(logits(model, kind), expected, atol=1e-6)
    assert bool(built) == (kind in ("left", "hole", "packed"))
    assert "USE_CASUAL_MASK" not in os.environ


def test_the_stock_switch_is_wrong_for_left_padding(tmp_path, monkeypatch):
    expected = logits(llama(), "left")
    monkeypatch.setenv("USE_CASUAL_MASK", "True")
    assert abs(logits(llama(), "left") - expected).max() > 0.1
    np.testing.assert_array_equal(logits(flagged(llama(), tmp_path), "left"), expected)
    assert os.environ["USE_CASUAL_MASK"] == "True"


def test_flash_attention_on_a_cpu_gives_way_to_a_mask(tmp_path):
    model = flagged(llama(use_flash_attention=True), tmp_path)
    np.testing.assert_allclose(logits(model, "left"), logits(llama(), "left"), atol=1e-5)


def test_labels_on_padding_keep_their_loss(tmp_path):
    batch = {"input_ids": IDS, "attention_mask": paddle.to_tensor(MASKS["right"]), "labels": IDS}
    assert float(flagged(llama(), tmp_path)(**batch)[0]) == float(llama()(**batch)[0])


def test_continuing_from_a_cache(tmp_path):
    def continued(model):
        _, cache = model(IDS[:, :3], use_cache=True)
        return model(IDS[:, 3:], past_key_values=cache, position_ids=paddle.arange(3, 6).expand([2, 3]))[0]

    np.testing.assert_array_equal(continued(flagged(llama(), tmp_path)), continued(llama()))


def test_row_indices_that_the_model_would_ignore(tmp_path):
    with pytest.raises(ASPError, match="needs use_flash_attention"):
        flagged(llama(), tmp_path)(IDS, attn_mask_startend_row_indices=paddle.full([2, 6], 3))
    assert "USE_CASUAL_MASK" not in os.environ


def test_training_with_recompute_is_unchanged(tmp_path):
    models = [llama(), llama()]
    for model, flag in zip(models, (False, True), strict=True):
        trainer_for(model, tmp_path, classes=ASP, asp=True, recompute=True, use_causal_mask=flag).train()
    assert_same(*map(weights, models))


def test_models_that_cannot_use_it_say_so(tmp_path, log):
    flagged(bert(), tmp_path)
    assert "use_casual_mask is ignored: BertForSequenceClassification" in log.text
    flagged(llama(alibi=True), tmp_path)
    assert "ALiBi" in log.text
