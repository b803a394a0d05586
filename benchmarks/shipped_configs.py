"""The shipped 8-GPU configs on eight simulated devices, at 1/256 of their size. Figures are scaled back up.

`llama`, `qwen2` and `tp2pp4` run their configs with a teacher, through pruning, a checkpoint and a resume, on
devices that reject more than 79 GiB / 256. The other runs vary the Llama config, prune by magnitude, and have
no teacher and no limit. Name runs to make only those.

The calibration of each block has the same peak, so all but two blocks come with the pattern.
"""

import re
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from harness import chosen_names

# isort: split
from paddlenlp.trainer import TrainerCallback
from paddlenlp.utils.log import logger

from paddlenlp_asp.files import read_json
from paddlenlp_asp.runtime.offload import release_freed_memory
from tests.device import shipped, simulator
from tests.device.ranks import on_devices

DEVICES = 8
GIB = 2**30 / shipped.SCALE
LLAMA = "llama/pretrain_argument.json"
VARIANT = {"capacity": 0, "asp_method": "magnitude", "asp_distill": False, "max_steps": 2}
PLAIN_SHARDING = VARIANT | {"sharding_parallel_config": ""}
RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": (LLAMA, {}),
    "qwen2": ("qwen2/pretrain_argument.json", {}),
    "sr_ste": (LLAMA, VARIANT | {"asp_recipe": "sr_ste"}),
    "stage2": (LLAMA, PLAIN_SHARDING | {"sharding": "stage2"}),
    "stage3": (LLAMA, PLAIN_SHARDING | {"sharding": "stage3"}),
    "tp2pp4": ("llama/pretrain_argument_tp2pp4.json", {"gradient_accumulation_steps": 4}),
}


class HostMemory(TrainerCallback):
    """How far this rank's host memory rises while it loads or saves a checkpoint, by sampling."""

    def __init__(self) -> None:
        self.rises: dict[str, int] = {}
        self._before = self._most = self._now()
        threading.Thread(target=self._sample, daemon=True).start()

    def on_init_end(self, *_: Any, **__: Any) -> None:
        # Memory that is free but still mapped would hide a rise.
        release_freed_memory()
        self._before = self._most = self._now()

    on_evaluate = on_init_end

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.rises["load"] = self._most - self._before

    def on_save(self, *_: Any, **__: Any) -> None:
        self.rises.setdefault("save", self._most - self._before)

    def _sample(self) -> None:
        while True:
            self._most = max(self._now(), self._most)
            time.sleep(0.02)

    @staticmethod
    def _now() -> int:
        kilobytes = int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        return 1024 * kilobytes - simulator.counters().live


def on_rank(folder: Path, config: str, flags: dict[str, Any]) -> tuple[Any, Any, dict[str, int]]:
    host = HostMemory()
    costs, metrics = shipped.run(folder, config, callbacks=[lambda: host], **flags)
    return costs, metrics, host.rises


def run(folder: Path, config: str, flags: dict[str, Any], host_phase: str) -> float:
    """Print the peaks of one launch, and return its validation loss."""
    ranks = on_devices(DEVICES, on_rank, folder, config, flags, timeout=3600)
    costs, metrics, rises = zip(*ranks, strict=True)
    peaks = {phase: max(cost.peak for rank in costs for cost in rank[phase]) / GIB for phase in costs[0]}
    print("  device GiB, fullest rank:", ", ".join(f"{phase} {peak:.1f}" for phase, peak in peaks.items()))
    trained = read_json(folder / "out/checkpoint-2/trainer_state.json")["log_history"]
    print(f"  it has a teacher: {any('asp_teacher_loss' in entry for entry in trained)}")
    if host_phase == "save":
        copied = [rank["save"][0].host_bytes / GIB for rank in costs]
        print(f"  GiB copied to the host in a save: all ranks {sum(copied):.0f}, fullest {max(copied):.0f}")
    host = [rank[host_phase] / GIB for rank in rises]
    print(
        f"  rise of host GiB in a {host_phase}: all ranks {sum(host):.0f}, fullest {max(host):.0f}",
        flush=True,
    )
    return metrics[0]["eval_loss"]


def main() -> None:
    logger.set_level("ERROR")
    for name in chosen_names(RUNS, __doc__):
        config, flags = RUNS[name]
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            shipped.prepare(folder, config.partition("/")[0], dense_blocks=2)
            print(name, flush=True)
            loss = run(folder, config, flags, "save")
            if "capacity" not in flags:
                print(f"{name}, resumed", flush=True)
                print(f"  the same final loss: {run(folder, config, flags, 'load') == loss}", flush=True)


if __name__ == "__main__":
    main()
