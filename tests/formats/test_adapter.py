import json

import numpy as np
import paddle
import pytest
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.transformers import AutoModelForSequenceClassification

from paddlenlp_asp import ASPCallback, load_pretrained
from paddlenlp_asp.runtime.outputs import main_output
from tests.support import Tokens, is_2_4, linears, trainer_for, weights
from tests.workflows.support import SAMPLING, TEMPLATE, assert_rejected, build, chat_model, run, save, succeed

IDS = paddle.to_tensor(Tokens().ids)


def logits(model):
    model.eval()
    return main_output(model(IDS)).numpy()


def with_random_adapters(model, **config):
    adapted = LoRAModel(model, LoRAConfig(target_modules=[".*_proj"], r=2, lora_alpha=8, **config))
    for weight in adapted.get_trainable_state_dict().values():
        weight.set_value(weight + 0.1 * paddle.randn(weight.shape))
    return adapted


def export(capsys, base, adapter, *words):
    return run(
        capsys,
        "export",
        base,
        "--adapter",
        adapter,
        "--format",
        "hf",
        "--output_dir",
        base.parent / "hf",
        *words,
    )


def assert_merged(folder, adapted, base):
    merged, before = load_pretrained(folder / "hf")[0], linears(weights(load_pretrained(base)[0]))
    np.testing.assert_allclose(logits(merged), logits(adapted), atol=1e-4)
    after = {name.removeprefix("bert."): weight for name, weight in weights(merged).items()}
    assert all(
        is_2_4(after[name]) and (after[name] != before[name]).any() for name in before if "_proj" in name
    )


@pytest.mark.parametrize("unified", [False, True])
def test_a_trainers_adapter_merges_with_the_tokenizer_and_the_chat_files(unified, tmp_path, capsys):
    model, tokenizer = load_pretrained(base := chat_model(tmp_path / "base"))
    trainer = trainer_for(
        adapted := with_random_adapters(model),
        tmp_path / "adapter",
        [ASPCallback],
        unified_checkpoint=unified,
    )
    trainer.train()
    trainer.save_model()
    assert_rejected(run(capsys, "verify", tmp_path / "adapter"), "export BASE --adapter")
    assert export(capsys, base, tmp_path / "adapter").status == 0
    succeed(capsys, "verify", tmp_path / "hf")
    assert_merged(tmp_path, adapted, base)
    assert load_pretrained(tmp_path / "hf")[1]("A model")["input_ids"] == tokenizer("A model")["input_ids"]
    assert (tmp_path / "hf/chat_template.jinja").read_text() == TEMPLATE
    assert json.loads((tmp_path / "hf/generation_config.json").read_text()) == SAMPLING


def test_an_adapters_end_of_text_token_and_settings_win(tmp_path, capsys):
    model = load_pretrained(base := chat_model(tmp_path / "base"))[0]
    model.config.eos_token_id = 9
    with_random_adapters(model).save_pretrained(str(tmp_path / "adapter"))
    (tmp_path / "adapter/generation_config.json").write_text('{"top_p": 0.5}')
    assert export(capsys, base, tmp_path / "adapter").status == 0
    assert json.loads((tmp_path / "hf/generation_config.json").read_text()) == SAMPLING | {
        "top_p": 0.5,
        "eos_token_id": 9,
    }
    assert json.loads((tmp_path / "hf/config.json").read_text())["eos_token_id"] == 9


def test_an_adapter_on_fused_layers(tmp_path, capsys):
    base = save(build("LlamaForCausalLM"), tmp_path / "base")
    model = load_pretrained(base, fuse_attention_qkv=True, fuse_attention_ffn=True)[0]
    (adapted := with_random_adapters(model)).save_pretrained(str(tmp_path / "adapter"))
    assert export(capsys, base, tmp_path / "adapter").status == 0
    assert_merged(tmp_path, adapted, base)


def test_an_adapter_brings_its_own_head_or_is_rejected(tmp_path, capsys):
    base = save(build("BertModel"), tmp_path / "base")
    for name, trainable in {"headless": None, "adapter": ["classifier.*"]}.items():
        model = load_pretrained(base, AutoModelForSequenceClassification, num_labels=3)[0]
        (adapted := with_random_adapters(model, trainable_modules=trainable)).save_pretrained(
            str(tmp_path / name)
        )
    assert_rejected(export(capsys, base, tmp_path / "headless"), "has classifier.weight")
    assert export(capsys, base, tmp_path / "adapter").status == 0
    assert_merged(tmp_path, adapted, base)


def test_the_wrong_base_or_folder_is_rejected(tmp_path, capsys):
    pruned, dense = (
        save(build("LlamaForCausalLM"), tmp_path / name, name == "pruned") for name in ("pruned", "dense")
    )
    wide = save(build("LlamaForCausalLM", hidden_size=32), tmp_path / "wide")
    for base in (pruned, dense):
        with_random_adapters(load_pretrained(base)[0]).save_pretrained(str(tmp_path / f"on {base.name}"))
    assert_rejected(export(capsys, dense, tmp_path / "on pruned"), "was trained on a pruned model")
    assert_rejected(export(capsys, pruned, tmp_path / "on dense"), "was trained without masks")
    assert_rejected(export(capsys, wide, tmp_path / "on pruned"), "hidden_size 16, not 32")
    (recovered := load_pretrained(pruned)[0]).set_state_dict(
        {name: w * 1.02 for name, w in recovered.state_dict().items()}
    )
    recovered.save_pretrained(str(tmp_path / "recovered"))
    assert_rejected(export(capsys, tmp_path / "recovered", tmp_path / "on pruned"), "on other weights")
    assert_rejected(export(capsys, pruned, dense), "has no lora_config.json")
    assert export(capsys, dense, tmp_path / "on dense", "--allow_dense").status == 0
    (tmp_path / "on pruned/lora_model_state.pdparams").unlink()
    assert_rejected(
        export(capsys, wide / "../pruned/", tmp_path / "on pruned", "--output_dir", tmp_path / "x"),
        "has no lora_model",
    )
