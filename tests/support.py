"""Tiny models, data and checks that the tests share."""

import importlib.util
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
from paddlenlp.transformers import BertConfig, BertForSequenceClassification, LlamaConfig, LlamaForCausalLM

from tests.device import simulator

VOCABULARY = 32
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
}


def current_device():
    """The CPU, unless this is a rank on the simulated device."""
    return simulator.NAME if paddle.get_device().startswith(simulator.NAME) else "cpu"


def fresh_names(seed):
    """As in a new process: optimizer checkpoints go by generated parameter names."""
    paddle.utils.unique_name.switch()
    paddle.seed(seed)


def llama(seed=0, **config):
    fresh_names(seed)
    return LlamaForCausalLM(LlamaConfig(**SIZES | {"use_cache": False, "initializer_range": 0.2} | config))


def bert(seed=0, **config):
    fresh_names(seed)
    return BertForSequenceClassification(BertConfig(**SIZES | {"initializer_range": 0.2} | config))


class Tokens(paddle.io.Dataset):
    def __init__(self, size=12, classify=False):
        self.ids = np.random.default_rng(0).integers(1, VOCABULARY, (size, 9))
        self.classify = classify

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        row = self.ids[index]
        return {"input_ids": row[:-1], "labels": int(row[0] % 2) if self.classify else row[1:]}


def trainer_for(model, folder, callbacks=None, classes=(Trainer, TrainingArguments), size=12, **flags):
    defaults = {
        "device": current_device(),
        "max_steps": 6,
        "learning_rate": 1e-2,
        "weight_decay": 0.01,
        "per_device_train_batch_size": 4,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    optimizers = flags.pop("optimizers", (None, None))
    data = Tokens(size, classify=isinstance(model, BertForSequenceClassification))
    args = classes[1](str(folder), **defaults | flags)
    return classes[0](
        model=model,
        args=args,
        train_dataset=data,
        eval_dataset=data,
        callbacks=callbacks,
        optimizers=optimizers,
    )


def weights(model):
    return {name: tensor.astype("float32").numpy() for name, tensor in model.state_dict().items()}


def linears(state):
    """The weights of a tiny model that are pruned by default."""
    found = {name: w for name, w in state.items() if w.ndim == 2 and ("_proj" in name or ".linear" in name)}
    assert found
    return found


def is_2_4(w):
    """Written apart from the package's own check."""
    return bool(np.isfinite(w).all() and ((w != 0).reshape(-1, 4, w.shape[1]).sum(1) == 2).all())


def assert_trained_sparse(after, before, moved=1.0):
    """The two largest of each four survive, and at least the fraction `moved` of them has moved."""
    for name, start in linears(before).items():
        groups = abs(start).reshape(-1, 4, start.shape[1])
        kept = (np.argsort(-groups, 1, kind="stable").argsort(1) < 2).reshape(start.shape)
        np.testing.assert_array_equal(after[name] != 0, kept, err_msg=name)
        assert (after[name] != start)[kept].mean() >= moved, name


def assert_same(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)


def watch_forward(model, at_once=False):
    """A list that gets, for each call of a pruned layer, whether its weight was 2:4 at that moment.

    Unless `at_once`, it starts with the first pass of training, after the dense loss is measured.
    """

    def look(layer, *_):
        if at_once or seen or layer.training:
            seen.append(is_2_4(layer.weight.astype("float32").numpy()))

    seen = []
    for name, layer in model.named_sublayers():
        if name.endswith(("_proj", "linear1", "linear2")):
            layer.register_forward_post_hook(look)
    return seen


class Logs(TrainerCallback):
    def __init__(self):
        self.entries = []

    def on_log(self, args, state, control, logs=None, **kwargs):
        self.entries.append(dict(logs))

    def of(self, key):
        return [entry[key] for entry in self.entries if "loss" in entry]

    def once(self, key):
        (value,) = (entry[key] for entry in self.entries if key in entry)
        return value


ROOT = Path(__file__).parents[1]


def example(name):
    """An example script as a module."""
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, ROOT / f"examples/{name}.py")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def as_flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def run_example(name, *config, **settings):
    """Run a script in this process, and return its eval_results.json."""
    fresh_names(0)
    with mock.patch.object(sys, "argv", [name, *map(str, config), *as_flags(settings)]):
        example(name).main()
    if paddle.distributed.get_rank():
        return None
    return json.loads(Path(settings["output_dir"], "eval_results.json").read_text())
