import numpy as np
import paddle
import pytest

from paddlenlp_asp import load_pretrained
from paddlenlp_asp.cpu_backend import enable_cpu_parallel
from paddlenlp_asp.tasks import task_of
from paddlenlp_asp.tasks.own_text import OwnText
from tests.ranks import on_ranks
from tests.workflows.support import build, chat_model, save


def rows_of(model, tokenizer, folder, tokens):
    samples = OwnText(model, task_of(model, tokenizer), folder).samples(tokens)
    return np.array([sample["input_ids"] for sample in samples])


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3", "Mistral", "GPT"])
def test_each_token_is_drawn_as_the_model_without_a_cache_would(family, tmp_path):
    tokenizer = load_pretrained(save(build("LlamaForCausalLM"), tmp_path / "m", tokenizer=True))[1]
    sizes = {"head_dim": 12} if family == "Qwen3" else {}
    model = build(
        f"{family}ForCausalLM", vocab_size=320, num_key_value_heads=2, initializer_range=0.7, **sizes
    )
    if family == "Mistral":
        model.lm_head.weight.set_value(8 * model.lm_head.weight)
    rows = rows_of(model, tokenizer, tmp_path, 200 * 16)
    logits = model(paddle.to_tensor(rows), use_cache=False)
    logits = logits[0] if isinstance(logits, tuple) else logits
    logs = paddle.nn.functional.log_softmax(logits).numpy()[:, 1:-1]
    surprise = -np.take_along_axis(logs, rows[:, 2:, None], -1).mean()
    entropy = -(np.exp(logs) * logs).sum(-1).mean()
    assert entropy < 4 and surprise == pytest.approx(entropy, abs=0.1)


def test_a_chat_model_writes_questions_answers_and_prose(tmp_path):
    model, tokenizer = load_pretrained(chat_model(tmp_path / "model", pruned=False))
    texts = [tokenizer.decode(row.tolist()) for row in rows_of(model, tokenizer, tmp_path, 16 * 128)]
    chats = [text for text in texts if text.startswith(" [user]")]
    assert len(chats) == 12 and len(set(texts)) == 16
    assert all("[assistant]" in chat[:-20] for chat in chats)


def test_it_is_seeded_and_written_once_for_the_same_weights(tmp_path):
    model, tokenizer = load_pretrained(chat_model(tmp_path / "model", pruned=False))
    few = rows_of(model, tokenizer, tmp_path / "elsewhere", 3 * 128)
    many = rows_of(model, tokenizer, tmp_path / "text", 8 * 128)
    assert few.shape == (3, 128) and (many[:3] == few).all()

    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    assert (rows_of(model, tokenizer, tmp_path / "text", 5 * 128) == many[:5]).all() and not calls
    model.lm_head.weight.set_value(-model.lm_head.weight)
    assert (rows_of(model, tokenizer, tmp_path / "text", 5 * 128) != many[:5]).any()


def test_a_model_that_fails_with_a_cache_writes_nothing_and_says_so(tmp_path, log):
    model, tokenizer = load_pretrained(chat_model(tmp_path / "model", pruned=False))
    model.forward = lambda input_ids: None
    assert not rows_of(model, tokenizer, tmp_path, 128).size and "cannot write its own text" in log.text


def on_a_rank(folder):
    enable_cpu_parallel()
    paddle.distributed.init_parallel_env()
    return rows_of(*load_pretrained(folder / "model"), folder / "ranks", 150 * 16)


@pytest.mark.slow
def test_replicas_share_the_writing_and_get_the_text_of_one_process(tmp_path):
    save(build("LlamaForCausalLM", vocab_size=320), tmp_path / "model", pruned=False, tokenizer=True)
    alone = rows_of(*load_pretrained(tmp_path / "model"), tmp_path / "alone", 150 * 16)
    for rows in on_ranks(2, on_a_rank, tmp_path):
        np.testing.assert_array_equal(rows, alone)
