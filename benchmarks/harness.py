"""What the benchmarks share. Import it before Paddle."""

import os
import time
from collections.abc import Callable

# Without this, MKL takes its slowest matmul on AMD processors.
os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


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
