"""The README's chat recipe, and how many of 60 short questions the merged model still answers.

The questions in questions.jsonl are model-labelled, and no setting was chosen by them. An answer is right if
its first 48 tokens, decoded greedily, hold one of the expected words. The recipe runs on all cores, and its
time is by the clock, so run it alone.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

from harness import ROOT, report, run_command, seconds

# isort: split
import paddle

from paddlenlp_asp import load_pretrained

CONFIG = ROOT / "llm_configs/smollm2/lora_argument.json"
NEW_TOKENS = 48


def run_recipe(adapter: Path, merged: Path) -> None:
    # Importing Paddle has set it, which would hold the recipe to one thread.
    os.environ.pop("OMP_NUM_THREADS", None)
    script = ROOT / "examples/run_finetune.py"
    subprocess.run([sys.executable, script, CONFIG, "--output_dir", adapter], check=True)
    run_command(
        "export", adapter / "pruned_base", "--adapter", adapter, "--format", "hf", "--output_dir", merged
    )


def replies_of(name: str | Path, questions: list[str]) -> list[str]:
    model, tokenizer = load_pretrained(name)
    assert tokenizer is not None
    tokenizer.padding_side = "left"
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]
    inputs = tokenizer(prompts, padding=True, return_attention_mask=True, return_tensors="pd")
    mask = inputs["attention_mask"]
    with paddle.no_grad():
        ids, _ = model.generate(
            inputs["input_ids"],
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clip(min=0),
            decode_strategy="greedy_search",
            max_new_tokens=NEW_TOKENS,
        )
    return tokenizer.batch_decode(ids.tolist(), skip_special_tokens=True)


def right_answers(name: str | Path, cases: list[dict]) -> int:
    """Print each reply, and count the right ones."""
    right = 0
    for case, reply in zip(cases, replies_of(name, [case["question"] for case in cases]), strict=True):
        is_right = any(re.search(rf"\b{re.escape(word)}\b", reply.lower()) for word in case["answers"])
        print(f"{'right' if is_right else 'wrong'}  {case['question']}  {reply!r}")
        right += is_right
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="A folder for the models. A finished one is only scored.")
    work = parser.parse_args().work
    merged = work / "chat-model"
    if not merged.is_dir():
        minutes = seconds(partial(run_recipe, work / "adapter", merged)) / 60
        report("The recipe's time", minutes, "min", at_most=25)
    cases = list(map(json.loads, (ROOT / "benchmarks/questions.jsonl").read_text().splitlines()))
    dense = right_answers(json.loads(CONFIG.read_text())["model_name_or_path"], cases)
    tuned = right_answers(merged, cases)
    report(f"Right answers of {len(cases)}: dense", dense, "")
    report(f"Right answers of {len(cases)}: pruned and tuned", tuned, "")
    report("The share of the dense model's", tuned / dense, "", at_least=0.7)


if __name__ == "__main__":
    main()
