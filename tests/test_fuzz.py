"""Damaged copies of good files must be read, or rejected with a message. FUZZ_ROUNDS sets how many."""

import io
import json
import os
import pickle
import random
import re
import struct
import zipfile
from dataclasses import dataclass

import numpy as np
import pytest
from safetensors.numpy import save

from paddlenlp_asp import ASPError, verify
from paddlenlp_asp.data.text import Text
from paddlenlp_asp.scripting import Corpus, parse_arguments, read_labelled_files
from paddlenlp_asp.storage.weights import open_weights
from tests.scripting.test_labelled import read_texts
from tests.support import ROOT

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 150))
WORDS = [
    *(bytes([byte]) for byte in b"\0\t\n\r \"',:;[]{}|~\x80\xff"),
    *b'null true -1 0 1e999 1e-320 NaN [] {} [[1]] "" "\\ud800" "\\u0000" *a &a <<: !!int !!set ? --'.split(),
    *(b"9" * 5000, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\xff\xfe", b'sep="\n', "稀疏".encode("gb18030")),
]


def mutated(data, rng):
    for _ in range(rng.choice((1, 1, 2, 4))):
        start = rng.randrange(len(data) + 1)
        end, word = start + rng.randrange(16), rng.choice(WORDS)
        start, end, new = rng.choice(
            [
                (start, start + 1, rng.randbytes(1)),
                (start, start + len(word), word),
                (start, start, word),
                (start, end, b""),
                (start, end, data[start:end] * 3),
                (start, len(data), b""),
                (*rng.choice([match.span() for match in re.finditer(rb'"[^"]*"|\w+|$', data)]), word),
            ]
        )
        data = data[:start] + new + data[end:]
    return data


@dataclass
class Flags:
    asp: bool = False
    name: str = ""
    steps: int = 0
    rate: float = 0
    layers: list[int] | None = None
    sharding: str = ""


def read_config(path):
    parse_arguments(Flags, argv=[str(path)])


def read_flags(path):
    parse_arguments(Flags, argv=os.fsdecode(path.read_bytes()).split())


def read_labelled(path):
    read_labelled_files(str(path), str(path), None, None)


def read_documents(path):
    for chunk in Text(str(path)).chunks():
        chunk.text.encode()


def read_windows(path, sources="1 {0} 2 {0}", shares="8,1,1"):
    for part in Corpus(sources.replace("{0}", str(path.parent))).split(shares, 2, None, 100, path.parent):
        assert all(len(part[index]["labels"]) == 2 for index in range(len(part)))


def read_corpus_settings(path):
    sources, _, shares = os.fsdecode(path.read_bytes()).partition("\n")
    # Any other word could name a folder outside the test's.
    if set(sources.split()[1::2]) == {"{0}"}:
        read_windows(path, sources, shares)


def read_model(path):
    verify(path.parent)


def read_torch_pickle(path):
    with zipfile.ZipFile(TORCH) as old, zipfile.ZipFile(path.with_name("pytorch_model.bin"), "w") as new:
        for name in old.namelist():
            new.writestr(name, path.read_bytes() if name.endswith("data.pkl") else old.read(name))
    read_model(path)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


TORCH = ROOT / "tests/models/data/gpt2/pytorch_model.bin"
with zipfile.ZipFile(TORCH) as archive:
    TORCH_PICKLE = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
WEIGHTS = {"fc.weight": np.eye(4, dtype="f2"), "fc.bias": np.ones(4, "u2")}
SAFE, IDS = {"model.safetensors": save(WEIGHTS, {"format": "np"})}, np.arange(24, dtype="u2")
RECORD = {"format_version": 1, "pattern": "2:4", "mask_algo": "mask_1d", "include": ["a*"], "exclude": "b"}
MODEL = {"asp": RECORD | {"latent": True}, "model_type": "gpt2", "vocab_size": 4}
TABLE = 'Title\nid,text,label\n1,"a, ""b""\nc",1.0\n\n2,很好,0\n'
RECORDS = b'{"text": "a b", "label": 1}\n\n{"text": "c", "label": 0}\n'
MMAP = b"MMIDIDX\0\0" + struct.pack("<QBQQ2i3q", 1, 8, 2, 1, 4, 20, 0, 8, 0)
LAZY = b"TNTIDX\0\0" + struct.pack("<6Q4q", 1, 8, 2, 1, 1, 1, 0, 1, 0, 24)
# The reader, the file to damage, and the files beside it.
CASES = [
    (read_config, "a.json", b'{"asp": "true", "name": "a", "steps": 1e4, "rate": 0.1, "layers": [1, 2]}', {}),
    (read_config, "a.yaml", b"_a: &a {asp: yes}\n<<: *a\nname: 2:4\nsteps: !!int 1\nsharding:\n- a\n", {}),
    (read_flags, "flags", b"--no_asp --name=a --steps 1e4 --rate -1 --layers 1,2 --sharding a b", {}),
    (read_labelled, "a.csv", TABLE.encode(), {}),
    (read_labelled, "a.tsv", TABLE.replace(",", "\t").encode("utf-16"), {}),
    (read_labelled, "a.jsonl", RECORDS, {}),
    (read_labelled, "a.json", b"[" + RECORDS.replace(b"\n\n", b",") + b"]", {}),
    (read_texts, "a.csv", b'text\n"a, b"\nc; d\n', {}),
    (read_documents, "a.txt", TABLE.encode("gb18030"), {}),
    (read_documents, "a.jsonl", RECORDS, {}),
    (read_windows, "a_ids.npy", npy(IDS), {}),
    (read_windows, "a.idx", MMAP, {"a.bin": IDS.tobytes()}),
    (read_windows, "a.idx", LAZY, {"a.bin": IDS.tobytes()}),
    (read_corpus_settings, "settings", b"1 {0} 2 {0}\n8,1,1", {"a_ids.npy": npy(IDS)}),
    (read_model, "model.safetensors", SAFE["model.safetensors"], {}),
    (
        read_model,
        "model.safetensors.index.json",
        json.dumps({"weight_map": dict.fromkeys(WEIGHTS, "model.safetensors")}).encode(),
        SAFE,
    ),
    (read_model, "config.json", json.dumps(MODEL).encode(), SAFE),
    (read_model, "model_state.pdparams", pickle.dumps(WEIGHTS, 2), {}),
    (read_model, "model_state.pdparams", pickle.dumps(WEIGHTS, 4), {}),
    (read_model, "pytorch_model.bin", TORCH.read_bytes(), {}),
    (read_torch_pickle, "data.pkl", TORCH_PICKLE, {}),
]


@pytest.mark.parametrize(("read", "name", "good", "others"), CASES, ids=[case[1] for case in CASES])
def test_damaged_files(read, name, good, others, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for other, content in (others | {name: good}).items():
        (tmp_path / other).write_bytes(content)
    read(path := tmp_path / name)
    rng = random.Random(0)
    for _ in range(ROUNDS):
        path.write_bytes(mutated(good, rng))
        try:
            read(path)
        except (ASPError, OSError) as error:
            assert str(error)


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_pickled_arrays_keep_their_values(protocol, tmp_path):
    values = np.arange(6, dtype="f4").reshape(2, 3)
    arrays = {
        "c": values,
        "f": values.T,
        "big": values.astype(">f4"),
        "empty": values[:0],
        "one": np.array(1),
    }
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps(arrays | {"other": np.array([None])}, protocol))
    tensors = open_weights(tmp_path / "a.pdparams").tensors
    assert {name: read().tolist() for name, read in tensors.items()} == {
        name: array.tolist() for name, array in arrays.items()
    }


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x04\x8e" + struct.pack("<Q", 1 << 50),
        b"\x80\x05\x96" + struct.pack("<Q", 1 << 50),
        b"\x80\x02}X\x01\0\0\0wcnumpy\nndarray\nJ\0\0\0\x01\x85Rs.",
        pickle.dumps({1: np.eye(4)}, 4),
    ],
    ids=["bytes", "bytearray", "array without data", "name"],
)
def test_a_pickle_gets_no_more_than_it_holds(content, tmp_path):
    (tmp_path / "a.pdparams").write_bytes(content)
    with pytest.raises(ASPError, match="damaged"):
        open_weights(tmp_path / "a.pdparams")
