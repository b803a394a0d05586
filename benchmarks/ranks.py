"""Runs a benchmark on loopback ranks, through Paddle's launcher."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path


def is_rank() -> bool:
    return "PADDLE_TRAINER_ID" in os.environ


def launch(script: str, *arguments: str, count: int = 2) -> None:
    """Print the lines that the ranks have reported."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as scratch:
        reports = Path(scratch, "reports")
        environment = os.environ | {
            "PADDLE_DISTRI_BACKEND": "gloo",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "BENCHMARK_REPORTS": str(reports),
        }
        options = f"--host 127.0.0.1 --ips 127.0.0.1 --start_port {port} --nproc_per_node {count}".split()
        command = [sys.executable, "-m", "paddle.distributed.launch", *options, os.path.abspath(script)]
        done = subprocess.run(
            [*command, *arguments], cwd=scratch, env=environment, capture_output=True, text=True, check=False
        )
        if done.returncode:
            sys.exit((done.stdout + done.stderr)[-3000:])
        print(reports.read_text(), end="", flush=True)
