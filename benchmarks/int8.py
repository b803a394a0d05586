"""DistilBERT for SST-2 through `prune` and an export in INT8: its size, speed and accuracy.

DATA holds sentence_polarity/ with train.csv and test.csv. Labels are used only to score the test sentences.
WORK keeps each stage, so that a run that is started again goes on where it was.
"""

import argparse
import csv
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from harness import report, run_command, seconds
from tokenizers import Tokenizer

from paddlenlp_asp.formats.onnx_runtime import open_session

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BASELINE, PRODUCT = "dense, fp32", "2:4, INT8"
BATCH_SIZE, TIMED_BATCHES, ROUNDS = 32, 8, 5

Feed = dict[str, np.ndarray]


def export_all(data: Path, work: Path) -> dict[str, Path]:
    text = data / "train.csv"
    if not (sparse := work / "distilbert").is_dir():
        run_command("prune", MODEL, "--calibration_file", text, "--output_dir", sparse)
    int8 = ["--quantize", "int8", "--calibration_file", text, "--max_seq_length", 128]
    sources: dict[str, list[object]] = {
        BASELINE: [MODEL, "--allow_dense"],
        "dense, INT8": [MODEL, "--allow_dense", *int8],
        "2:4, fp32": [sparse],
        PRODUCT: [sparse, *int8],
    }
    files = {}
    for name, words in sources.items():
        folder = work / f"distilbert-{name.replace(', ', '-').replace(':', '').lower()}"
        if not folder.is_dir():
            print(run_command("export", *words, "--format", "onnx", "--output_dir", folder))
        files[name] = folder / "model.onnx"
    print(run_command("verify", files[PRODUCT]).splitlines()[-1])
    return files


def read_test_set(path: Path, tokenizer: Tokenizer) -> tuple[list[Feed], np.ndarray]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    tokenizer.enable_padding()
    feeds = []
    for start in range(0, len(rows), BATCH_SIZE):
        encoded = tokenizer.encode_batch([row["text"] for row in rows[start : start + BATCH_SIZE]])
        ids, mask = [text.ids for text in encoded], [text.attention_mask for text in encoded]
        feeds.append({"input_ids": np.array(ids), "attention_mask": np.array(mask)})
    return feeds, np.array([int(row["label"]) for row in rows])


def predict(session: onnxruntime.InferenceSession, feeds: list[Feed]) -> np.ndarray:
    return np.concatenate([session.run(["logits"], feed)[0].argmax(-1) for feed in feeds])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    options = parser.parse_args()
    data = options.data / "sentence_polarity"
    files = export_all(data, options.work)
    tokenizer = Tokenizer.from_file(str(files[BASELINE].with_name("tokenizer.json")))
    feeds, labels = read_test_set(data / "test.csv", tokenizer)
    sessions = {name: open_session(path) for name, path in files.items()}
    accuracies = {name: 100 * np.mean(predict(sessions[name], feeds) == labels) for name in files}
    # The files take turns, so that a slow spell of the machine meets them all.
    rounds = [
        {name: seconds(partial(predict, sessions[name], feeds[:TIMED_BATCHES])) for name in files}
        for _ in range(ROUNDS)
    ]
    times = {name: min(timed[name] for timed in rounds) for name in files}
    sizes = {name: path.stat().st_size for name, path in files.items()}
    for name in files:
        size, speed, points = (0.3, 1.5, 1.5) if name == PRODUCT else (0, 0, 0)
        report(f"{name}: size", sizes[name] / 1e6, "MB")
        report(f"{name}: accuracy", accuracies[name], "%")
        if name != BASELINE:
            lost = accuracies[BASELINE] - accuracies[name]
            report(f"{name}: size against dense fp32", sizes[name] / sizes[BASELINE], "x", at_most=size)
            report(f"{name}: speed against dense fp32", times[BASELINE] / times[name], "x", at_least=speed)
            report(f"{name}: accuracy below dense fp32", lost, "points", at_most=points)


if __name__ == "__main__":
    main()
