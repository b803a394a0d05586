"""Saved models, and the command run in this process."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
from paddlenlp import transformers

from paddlenlp_asp import load_pretrained, prune_model
from paddlenlp_asp.cli import main
from paddlenlp_asp.data.samples import Samples
from paddlenlp_asp.data.text import Text
from paddlenlp_asp.models import qwen3
from paddlenlp_asp.models.config import new_model
from paddlenlp_asp.scripting.vocabulary import build_tokenizer
from paddlenlp_asp.tasks import task_of
from tests.support import SIZES, fresh_names

TEXT = "A sparse model keeps two weights of every four. 稀疏模型 runs on tensor cores, at last.\n" * 30
WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *["a", "sparse", "model", "keeps", "two", "weights", "##s", "of", "every", "four", "."],
]


def build(name, **config):
    """A tiny model of the PaddleNLP class `name`."""
    fresh_names(0)
    cls = getattr(qwen3 if name.startswith("Qwen3") else transformers, name)
    settings = SIZES | {"intermediate_size": 32, "initializer_range": 0.2} | config
    config = cls.config_class(**settings)
    config.update(settings)
    model = (
        new_model(config, cls)
        if config.model_type == "deberta-v2" or hasattr(config, "head_dim")
        else cls(config)
    )
    # Biases and norms that start as constants would hide a wrong mapping.
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.set_value(weight + 0.1 * weight.clone().detach().normal_())
    model.eval()
    return model


def save(model, folder, pruned=True, safe=True, tokenizer=False, **settings):
    if pruned:
        prune_model(model, **settings)
    model.save_pretrained(str(folder), safe_serialization=safe)
    if tokenizer and model.config.model_type == "bert":
        Path(folder, "vocab.txt").write_text("\n".join(WORDS))
        transformers.BertTokenizer(str(folder / "vocab.txt")).save_pretrained(str(folder))
    elif tokenizer:
        (text := folder.parent / "corpus.txt").write_text(TEXT)
        build_tokenizer([Text(str(text))], 320, folder)
    return folder


def run(capsys, *words):
    capsys.readouterr()
    try:
        status = main([str(word) for word in words])
    except SystemExit as stop:
        status = stop.code
    out, err = capsys.readouterr()
    return SimpleNamespace(status=status, out=out, err=err, json=lambda: json.loads(out))


def assert_rejected(result, message):
    assert (result.status, result.out) == (2, "")
    assert message in result.err.splitlines()[-1] and "Traceback" not in result.err, result.err


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}\n"
)
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "eos_token_id": [2, 3], "min_p": 0.1}


def chat_model(folder, **options):
    model = build("LlamaForCausalLM", vocab_size=320, max_position_embeddings=128, use_cache=False)
    save(model, folder, tokenizer=True, **options)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "generation_config.json").write_text(json.dumps(SAMPLING))
    return folder


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def succeed(capsys, *words):
    result = run(capsys, *words)
    assert result.status == 0, result.err
    return result


def samples_of(text, folder, length=None, **options):
    model, tokenizer = load_pretrained(folder)
    return Samples(Text(text, **options), task_of(model, tokenizer or object()), length)


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS[5:10] + WORDS[12:], random.integers(5, 11))) for _ in range(count)]


def classifier(folder, change=lambda model: None):
    """Its two classes are about equally likely, and it is sure of most texts."""
    model = build("BertForSequenceClassification", num_hidden_layers=1, initializer_range=0.4)
    change(model)
    tokenizer = load_pretrained(save(model, folder, pruned=False, tokenizer=True))[1]
    logits = np.concatenate(
        [model(paddle.to_tensor([tokenizer(text)["input_ids"]])) for text in sentences(60, 9)]
    )
    scale = 8 / np.diff(logits).std()
    model.classifier.weight.set_value(model.classifier.weight * scale)
    model.classifier.bias.set_value(
        (model.classifier.bias.numpy() - np.median(logits, 0)) * np.float32(scale)
    )
    return save(model, folder, pruned=False, tokenizer=True)
