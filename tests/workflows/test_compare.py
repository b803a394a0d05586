import shlex

import numpy as np
import paddle
import pytest

from paddlenlp_asp import load_pretrained
from tests.workflows.support import assert_rejected, build, run, save, succeed
from tests.workflows.test_prune_and_eval import llama, text, windows  # noqa: F401

SENTENCES = ["a sparse model", "two weights of every four .", "model keeps two", "four"]


@pytest.fixture(scope="module")
def pruned(llama):  # noqa: F811
    return save(build("LlamaForCausalLM", vocab_size=320), llama.parent / "pruned")


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def kl(dense, pruned):
    return (np.exp(log_softmax(dense)) * (log_softmax(dense) - log_softmax(pruned))).sum(-1)


def test_a_language_model(llama, pruned, text, capsys):  # noqa: F811
    words = ["compare", llama, pruned, "--text_file", text, "--num_samples", 5]
    result, ids = run(capsys, *words, "--json").json(), paddle.to_tensor(windows(llama, 5))
    models = [load_pretrained(folder)[0] for folder in (llama, pruned)]
    first, second = (model(ids)[0].numpy() for model in models)
    assert result["kl"] == pytest.approx(kl(first, second).mean(), rel=1e-4)
    assert result["top1_agreement"] == (first.argmax(-1) == second.argmax(-1)).mean()
    tokenizer = load_pretrained(llama)[1]
    for name, model in zip(["dense", "pruned"], models, strict=True):
        loss = float(model(ids[:, :-1], labels=ids[:, 1:])[0])
        assert result[f"{name}_perplexity"] == pytest.approx(np.exp(loss), rel=1e-4)
        for reply in result["continuations"]:
            prompt, new = tokenizer(reply["prompt"])["input_ids"][-8:], []
            for _ in range(8):
                new.append(int(model(paddle.to_tensor([prompt + new]))[0][0, -1].argmax()))
            assert reply[name] == tokenizer.decode(new)
    assert f"Top-1 agreement: {result['top1_agreement']:.1%}" in run(capsys, *words).out


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("BertModel", {}),
        ("BertForSequenceClassification", {}),
        ("BertForSequenceClassification", {"num_labels": 1}),
        ("BertForTokenClassification", {}),
        ("BertForQuestionAnswering", {}),
    ],
)
def test_each_head_is_measured_on_real_tokens_alone(name, config, tmp_path, capsys):
    dense = save(build(name, **config), tmp_path / "dense", pruned=False, tokenizer=True)
    sparse = save(build(name, **config), tmp_path / "sparse")
    (path := tmp_path / "lines.txt").write_text("\n".join(SENTENCES))
    result = run(capsys, "compare", dense, sparse, "--text_file", path, "--json").json()
    (model, tokenizer), other = load_pretrained(dense), load_pretrained(sparse)[0]
    ids = [paddle.to_tensor([tokenizer(sentence)["input_ids"]]) for sentence in SENTENCES]
    pairs = [
        [np.array(one(row)[0] if name == "BertModel" else one(row)) for one in (model, other)] for row in ids
    ]
    if name == "BertModel":
        vectors = [[states[0].mean(0) for states in pair] for pair in pairs]
        wanted = {"cosine": np.mean([a @ b / np.sqrt((a @ a) * (b @ b)) for a, b in vectors])}
    elif config:
        wanted = {"squared_error": np.mean([np.square(a - b) for a, b in pairs])}
    else:
        wanted = {"kl": np.concatenate([kl(*pair).ravel() for pair in pairs]).mean()}
    assert {key: result[key] for key in wanted} == pytest.approx(wanted, rel=1e-3)
    assert (result["samples"], result["tokens"]) == (4, sum(row.shape[1] for row in ids))


@pytest.mark.parametrize(("name", "pad_id"), [("Qwen2", 319), ("Qwen2", None), ("GPT", 319)])
def test_a_decoder_scores_each_text_by_its_last_token(name, pad_id, tmp_path, capsys):
    sizes = {"vocab_size": 320, "max_position_embeddings": 64, "num_key_value_heads": 2}
    model = build(f"{name}ForSequenceClassification", pad_token_id=pad_id, eos_token_id=319, **sizes)
    dense, sparse = save(model, tmp_path / "dense", pruned=False, tokenizer=True), tmp_path / "sparse"
    (path := tmp_path / "rows.csv").write_text("\n".join(["text", *SENTENCES * 3]))
    succeed(capsys, "prune", dense, "--calibration_file", path, "--output_dir", sparse)
    result = succeed(capsys, "compare", dense, sparse, "--text_file", path, "--json").json()
    (other, tokenizer), wanted = load_pretrained(sparse), []
    assert other.config.pad_token_id == pad_id
    # Qwen2's own head does not run without one.
    model.config.pad_token_id = other.config.pad_token_id = 319
    for sentence in SENTENCES:
        ids = paddle.to_tensor([tokenizer(sentence)["input_ids"]])
        wanted.append(kl(*(np.array(one(ids)).reshape(2) for one in (model, other))))
    assert result["kl"] == pytest.approx(np.mean(wanted), rel=1e-3)


def test_layers_are_ranked_by_their_own_cost_and_the_globs_work(llama, pruned, text, tmp_path, capsys):  # noqa: F811
    words = ["compare", llama, pruned, "--text_file", text, "--num_samples", 3, "--layers"]
    layers = run(capsys, *words, "--json", "--plot", tmp_path / "costs.png").json()["layers"]
    ids, sparse = paddle.to_tensor(windows(llama, 3)), load_pretrained(pruned)[0].state_dict()
    for layer in layers[::4]:
        model = load_pretrained(llama)[0]
        dense = model(ids)[0].numpy()
        model.state_dict()[layer["name"]].set_value(sparse[layer["name"]])
        assert layer["kl"] == pytest.approx(kl(dense, model(ids)[0].numpy()).mean(), rel=1e-3)
    assert len(layers) == 14 and layers == sorted(layers, key=lambda layer: -layer["kl"])
    assert (tmp_path / "costs.png").read_bytes().startswith(b"\x89PNG")
    advice = shlex.split(run(capsys, *words).out.rpartition("with: ")[2])
    assert (
        "11 weights pruned"
        in run(capsys, "prune", llama, "--method=magnitude", "--output_dir", tmp_path / "out", *advice).out
    )
    words[2] = tmp_path / "out"
    advice = shlex.split(run(capsys, *words).out.rpartition("with: ")[2])
    assert (
        "8 weights pruned"
        in run(capsys, "prune", llama, "--method=magnitude", "--output_dir", tmp_path / "next", *advice).out
    )


def test_models_that_cannot_be_compared(llama, pruned, text, tmp_path, capsys):  # noqa: F811
    wider = save(build("LlamaForCausalLM", vocab_size=320, hidden_size=32), tmp_path / "wider")
    for models, message in [((llama, wider), "hidden_size 16, not 32"), ((pruned, llama), "dense one first")]:
        assert_rejected(run(capsys, "compare", *models, "--text_file", text), message)


def test_prune_ends_with_a_summary_on_the_end_of_the_text(llama, text, tmp_path, capsys):  # noqa: F811
    options = ["--method", "wanda", "--calibration_file", text, "--num_samples", 5]
    printed = run(capsys, "prune", llama, "--output_dir", tmp_path / "out", *options).out
    every = load_pretrained(llama)[1](text.read_text(), add_special_tokens=False)["input_ids"]
    count = len(tenth := every[-(len(every) // 10) :]) // 16
    ids = paddle.to_tensor(tenth[: 16 * count]).reshape([count, 16])
    wanted = kl(*(load_pretrained(folder)[0](ids)[0].numpy() for folder in (llama, tmp_path / "out"))).mean()
    assert f"On {count} held-out samples" in printed and f"from the dense model: {wanted:.4f}" in printed
