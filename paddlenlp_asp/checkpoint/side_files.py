"""The files beside a model's weights, which go wherever the model goes.

Whatever is not known to be weights or the state of a run is carried over, such as the files of
sentence-transformers, a chat template, a licence and a model card.
"""

import os
import re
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
_WEIGHTS = ["*.safetensors*", "*.pd*", "pytorch_model*", "*_model.h5", "*.msgpack", "*.ot", "consolidated*"]
_WEIGHTS += ["*.onnx*", "*.gguf", "*.tflite", "*.ckpt*", "openvino_*", "model.json", "model.pt*", "*.distcp"]
_OF_A_RUN = ["config.json", "model_config.json", "lora_config.json", "asp*.json", "model_meta.json", "*.log"]
_OF_A_RUN += ["training_args.bin", "trainer_state.json", "*_results.json", "optimizer*", "scheduler*"]
_OF_A_RUN += ["rng_state*", "scaler*", "*.metadata"]
_OTHER_FOLDERS = ["checkpoint-*", "overwritten*", "runs", "log", "logs", "data_cache", "dist_ckpt"]
_OTHER_FOLDERS += ["onnx", "openvino", "coreml", "original", "__pycache__"]
# A module of sentence-transformers, which may have weights of its own.
_MODULE = re.compile(r"\d+_[A-Z]\w+")
_MOST_BYTES = 128 << 20
_MOST_FILES_IN_FOLDER = 100


def matches(name: str, globs: Iterable[str]) -> bool:
    """Return whether the first component of the relative path `name` matches one of `globs`."""
    return any(fnmatch(name.partition("/")[0], glob) for glob in globs)


def side_files(sizes: Mapping[str, int], source: str) -> list[str]:
    """Choose among the files of a model's folder or repository, which come as relative paths with sizes."""
    with_weights = {name.partition("/")[0] for name in sizes if matches(Path(name).name, _WEIGHTS)}

    def is_side_file(name: str) -> bool:
        top, nested, _ = name.partition("/")
        if any(part.startswith(".") for part in name.split("/")):
            return False
        if nested:
            return bool(_MODULE.fullmatch(top)) or not (top in with_weights or matches(top, _OTHER_FOLDERS))
        return not matches(name, _WEIGHTS + _OF_A_RUN)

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
    paths = []
    for entry in folder.iterdir():
        if entry.is_dir() and not matches(entry.name, (".*", *_OTHER_FOLDERS)):
            inside = list(islice(entry.rglob("*"), _MOST_FILES_IN_FOLDER + 1))
            # A larger tree is a data set or an environment.
            paths += inside if len(inside) <= _MOST_FILES_IN_FOLDER else []
        else:
            paths.append(entry)
    files = [path for path in paths if path.is_file() and os.access(path, os.R_OK)]
    return side_files(
        {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}, str(folder)
    )
