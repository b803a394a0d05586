"""The files beside a model's weights, which go wherever the model goes.

Whatever is not known to be weights or the state of a run is carried over, such as the files of
sentence-transformers, a chat template, a licence and a model card.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatch
from itertools import accumulate, islice
from pathlib import Path

from ..errors import first_few, warn_once

TOKENIZER_FILES = ["tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab*", "merges.txt"]
TOKENIZER_FILES += ["*.model", "*.tiktoken", "chat_template.json"]
EMBEDDER_FILES = ["modules.json", "sentence_*_config.json", "config_sentence_transformers.json"]
EMBEDDER_FILES += ["[0-9]_Pooling", "[0-9]_Dense", "[0-9]_Normalize"]
CHAT_TEMPLATE = "chat_template.jinja"

# A copy of the weights in any format would be stale.
_WEIGHTS = ["*.safetensors*", "*.pdparams*", "*.pdiparams*", "*.pdmodel", "*.pdopt", "model.json", "*.distcp"]
_WEIGHTS += ["pytorch_model*", "*_model.h5", "*.msgpack", "*.ot", "consolidated*", "*.onnx*", "*.gguf"]
_WEIGHTS += ["*.tflite", "*.ckpt*", "openvino_*"]
# Such a file may also be a small head of its own, so its name and its size decide.
_TENSORS, _NAMES_OF_WEIGHTS = (".pt", ".pth", ".bin"), re.compile("model|weights|best|checkpoint")
_OF_A_RUN = ["config.json", "model_config.json", "lora_config.json", "asp.json", "asp_inputs.json", "*.log"]
_OF_A_RUN += ["training_args.bin", "trainer_state.json", "*_results.json", "model_meta.json", "*.metadata"]
_OF_A_RUN += ["optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth", "*.pdscaler", "events.out.*"]
_OTHER_FOLDERS = ["checkpoint-*", "overwritten*", "runs", "log", "logs", "wandb", "mlruns", "data_cache"]
_OTHER_FOLDERS += ["dist_ckpt", "onnx", "openvino", "coreml", "original", "__pycache__"]
# A module of sentence-transformers may have weights of its own, but its Transformer is the model itself.
_MODULE = re.compile(r"\d\d?_(?!.*(Transformer|BERT))[A-Z]\w+")
_MOST_BYTES = 128 << 20
_MOST_FILES_IN_FOLDER = 100


def matches(name: str, globs: Iterable[str]) -> bool:
    """Return whether the first component of the relative path `name` matches one of `globs`."""
    return any(fnmatch(name.partition("/")[0], glob) for glob in globs)


def side_files(sizes: Mapping[str, int], source: str) -> list[str]:
    """Choose among the files of a model's folder or repository, which come as relative paths with sizes."""
    model_bytes = sum(size for name, size in sizes.items() if "/" not in name and matches(name, _WEIGHTS))

    def is_weights(name: str) -> bool:
        file = name.rpartition("/")[2]
        is_likely = bool(_NAMES_OF_WEIGHTS.search(file)) or 4 * sizes[name] > model_bytes
        return matches(file, _WEIGHTS) or (file.endswith(_TENSORS) and is_likely)

    with_weights = {name.partition("/")[0] for name in filter(is_weights, sizes)}
    counts = Counter(name.partition("/")[0] for name in sizes)

    def is_side_file(name: str) -> bool:
        top, nested, _ = name.partition("/")
        # A larger tree is a data set or an environment.
        if any(part.startswith(".") for part in name.split("/")) or counts[top] > _MOST_FILES_IN_FOLDER:
            return False
        if nested and _MODULE.fullmatch(top):
            return True
        return top not in with_weights and not matches(top, _OTHER_FOLDERS if nested else _OF_A_RUN)

    names = sorted(filter(is_side_file, sizes), key=lambda name: (sizes[name], name))
    totals = accumulate(0 if matches(name, TOKENIZER_FILES) else sizes[name] for name in names)
    large = [
        name
        for name, total in zip(names, totals, strict=True)
        if total > _MOST_BYTES and not matches(name, TOKENIZER_FILES)
    ]
    if large:
        warn_once(f"These files of {source} are too large to go along with the model: {first_few(large)}.")
    return sorted(set(names) - set(large))


def side_files_in(folder: Path) -> list[str]:
    files: list[Path] = []
    for entry in folder.iterdir():
        is_wanted = entry.is_dir() and not matches(entry.name, (".*", *_OTHER_FOLDERS))
        found = filter(Path.is_file, entry.rglob("*") if is_wanted else [entry])
        files += (path for path in islice(found, _MOST_FILES_IN_FOLDER + 1) if os.access(path, os.R_OK))
    return side_files(
        {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}, str(folder)
    )
