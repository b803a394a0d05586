"""What the benchmarks share. Import it before Paddle."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path

from paddlenlp_asp.runtime import blas as blas

ROOT = Path(__file__).parents[1]
# For the simulated device, which is a part of the tests.
sys.path.append(str(ROOT))


def run_example(name: str, output: Path, *flags: str, **settings: object) -> dict[str, float]:
    """Run an example script, and return its results with its processor `seconds`. A finished one is kept."""
    results = output / "eval_results.json"
    if not results.is_file():
        named = (f"--{flag}={value}" for flag, value in (settings | {"output_dir": output}).items())
        command = [sys.executable, str(ROOT / f"examples/{name}.py"), *flags, *named]
        start = sum(os.times()[2:4])
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr[-2000:])
        spent = {"seconds": sum(os.times()[2:4]) - start}
        results.write_text(json.dumps(json.loads(results.read_text()) | spent))
    return json.loads(results.read_text())


def run_command(*words: object) -> str:
    """Run `paddlenlp-asp`, and return what it prints. Its progress is shown."""
    command = [sys.executable, "-m", "paddlenlp_asp", *map(str, words)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def chosen_names(known: Collection[str], description: str | None) -> list[str]:
    """Return the names that the command line gives, or all `known` ones if it gives none."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(map(repr, known))}")
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown name {unknown[0]!r}: choose from {', '.join(map(repr, known))}")
    return names or list(known)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def child_seconds(work: Callable[..., object], *args: object, **kwargs: object) -> float:
    """Return the processor time of the processes that `work` runs."""
    start = sum(os.times()[2:4])
    work(*args, **kwargs)
    return sum(os.times()[2:4]) - start


def fastest(work: Callable[[], object], repeats: int = 5) -> float:
    return min(seconds(work) for _ in range(repeats))


def report(what: str, value: float, unit: str, at_least: float = 0, at_most: float = 0) -> None:
    """Print a figure beside its target, if it has one."""
    line = f"{what:<66}{value:>11,.3f} {unit}"
    if at_least or at_most:
        met = value >= at_least if at_least else value <= at_most
        target = f"at least {at_least:,g}" if at_least else f"at most {at_most:,g}"
        line += f"   target {target}: {'met' if met else 'MISSED'}"
    if os.environ.get("PADDLE_TRAINER_ID") is None:
        print(line, flush=True)
    elif os.environ["PADDLE_TRAINER_ID"] == "0":
        with open(os.environ["BENCHMARK_REPORTS"], "a") as file:
            print(line, file=file)
