"""The INT8 file for a CPU beside onnxruntime's `quantize_dynamic`: size, time and distance from float32.

DATA holds sentence_polarity/, wikigold/ and cranfield/. Both files come from one float32 graph, and are
scored on texts that the calibration has not read, in padded batches. WORK keeps the exports.
"""

import argparse
import os
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

from harness import report
from ladder import EMBEDDER, LENGTH, cranfield, read_conll, read_csv, texts_of

# isort: split
import numpy as np
from onnxruntime import InferenceSession
from onnxruntime.quantization import quantize_dynamic
from tokenizers import Tokenizer

from paddlenlp_asp import export, prune
from paddlenlp_asp.formats.onnx_runtime import Feed, open_session, run_onnx

MODELS = {
    "classifier": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "tagger": "dslim/bert-base-NER",
    "embedder": EMBEDDER,
}
FLOAT, DYNAMIC, OURS = "float32", "quantize_dynamic", "INT8"
BATCH_SIZE = 16
SCORED_TEXTS = 400
SINGLE_TEXTS = 48


def texts_for(task: str, data: Path) -> tuple[list[str], list[str]]:
    """Return the texts to calibrate on, and those to score on."""
    if task == "classifier":
        folder = data / "sentence_polarity"
        return texts_of(read_csv(folder / "train.csv")), texts_of(read_csv(folder / "test.csv"))
    if task == "tagger":
        folder = data / "wikigold"
        return texts_of(read_conll(folder / "train.conll")), texts_of(read_conll(folder / "test.conll"))
    queries, passages, _ = cranfield(data)
    return passages[::2], queries + passages[1::2]


def export_all(model: str, text: list[str], is_sparse: bool, work: Path) -> dict[str, Path]:
    """Return the three files of one model."""
    if is_sparse:
        if not (work / "model").is_dir():
            prune(model, calibration_file=text, max_seq_length=LENGTH, output_dir=work / "model")
        model = str(work / "model")
    files = {FLOAT: work / "float/model.onnx", DYNAMIC: work / "dynamic.onnx", OURS: work / "int8/model.onnx"}
    if not files[FLOAT].is_file():
        export(model, format="onnx", allow_dense=True, output_dir=files[FLOAT].parent)
    if not files[DYNAMIC].is_file():
        # This is its most accurate form on a CPU with VNNI. On another, it needs `reduce_range`.
        quantize_dynamic(files[FLOAT], files[DYNAMIC], per_channel=True)
    if not files[OURS].is_file():
        export(
            model,
            format="onnx",
            allow_dense=True,
            quantize="int8",
            calibration_file=text,
            max_seq_length=LENGTH,
            output_dir=files[OURS].parent,
        )
    return files


def batches_of(texts: list[str], size: int, tokenizer: Tokenizer) -> list[Feed]:
    """Pad the texts in the order in which they come, as a server would."""
    batches = []
    for start in range(0, len(texts), size):
        encoded = tokenizer.encode_batch(texts[start : start + size])
        ids = [text.ids for text in encoded]
        mask = [text.attention_mask for text in encoded]
        batches.append({"input_ids": np.array(ids), "attention_mask": np.array(mask)})
    return batches


def run_in_turns(
    sessions: dict[str, InferenceSession], batches: list[Feed]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return each file's last output without padding, and its processor time for each batch."""
    outputs: dict[str, list[np.ndarray]] = {name: [] for name in sessions}
    times: dict[str, list[float]] = {name: [] for name in sessions}
    for batch in batches:
        for name, session in sessions.items():
            start = time.process_time()
            output = run_onnx(session, batch)[-1]
            times[name].append(time.process_time() - start)
            if output.ndim == 3:
                output = output[batch["attention_mask"] > 0]
            outputs[name].append(output)
    joined = {name: np.concatenate(parts) for name, parts in outputs.items()}
    return joined, {name: np.array(values) for name, values in times.items()}


def measure(task: str, options: argparse.Namespace) -> None:
    calibration, texts = texts_for(task, options.data)
    work = options.work / (f"{task}-sparse" if options.sparse else task)
    files = export_all(MODELS[task], calibration, options.sparse, work)
    tokenizer = Tokenizer.from_file(str(files[FLOAT].with_name("tokenizer.json")))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(LENGTH)
    sessions = {name: open_session(path, intra_op_num_threads=1) for name, path in files.items()}
    outputs, padded = run_in_turns(sessions, batches_of(texts[:SCORED_TEXTS], BATCH_SIZE, tokenizer))
    _, single = run_in_turns(sessions, batches_of(texts[:SINGLE_TEXTS], 1, tokenizer))

    size = files[OURS].stat().st_size / files[FLOAT].stat().st_size
    report(f"{task}: size against {FLOAT}", size, "x", at_most=0.3)
    report(f"{task}: speed against {FLOAT}", np.median(padded[FLOAT] / padded[OURS]), "x")
    for what, times in {"padded batches": padded, "single texts": single}.items():
        report(
            f"{task}: time against {DYNAMIC}, {what}", np.median(times[OURS] / times[DYNAMIC]), "x", at_most=1
        )
    errors = {}
    for name in (DYNAMIC, OURS):
        errors[name] = np.square(outputs[name] - outputs[FLOAT]).sum() / np.square(outputs[FLOAT]).sum()
        report(f"{task}: relative squared error of {name}", 100 * errors[name], "%")
        if task != "embedder":
            changed = np.mean(outputs[name].argmax(-1) != outputs[FLOAT].argmax(-1))
            report(f"{task}: answers that {name} changes", 100 * changed, "%")
    report(f"{task}: error against {DYNAMIC}", errors[OURS] / errors[DYNAMIC], "x", at_most=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--sparse", action="store_true", help="prune each model first")
    options = parser.parse_args()
    for task in options.tasks:
        measure(task, options)


if __name__ == "__main__":
    main()
