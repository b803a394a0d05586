"""Real ranks on the loopback interface. They fork from one process that has paid for importing Paddle."""

import itertools
import multiprocessing
import os
import signal
import socket
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing import connection, forkserver
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
# A port is taken only some time after it was found free. So each pytest worker has a range of its own, below
# the ports that the kernel hands out.
_FIRST_PORT = 12000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 20)
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 1000))
_SERVER = forkserver.ForkServer()
_SERVER.set_forkserver_preload(["tests.preload"])


class RankError(AssertionError):
    pass


def free_ports(count):
    return list(itertools.islice(filter(_is_free, _PORTS), count))


def _is_free(port):
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True
    return False


def on_ranks(count, function, /, *args, timeout=120, server=_SERVER, environment=None, **kwargs):
    """Each rank's result of `function`. If one raises, dies or is too slow, all are ended.

    The ranks fork from `server`, which gets the variables in `environment` when it first starts.
    """
    context = multiprocessing.get_context("forkserver")
    with mock.patch.dict(os.environ, ENVIRONMENT | (environment or {})):
        server.ensure_running()
    processes, pipes = [], {}
    with tempfile.TemporaryDirectory() as logs:
        try:
            for rank, variables in enumerate(_environments(count)):
                reader, writer = context.Pipe(duplex=False)
                work = (variables, Path(logs, str(rank)), writer, function, args, kwargs)
                processes.append(context.Process(target=_rank, args=work))
                with mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
                    processes[-1].start()
                writer.close()
                pipes[reader] = rank
            return _results(pipes, time.monotonic() + timeout, Path(logs))
        finally:
            for process in processes:
                # Each rank leads a process group, which takes in whatever it has started.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join()


def _environments(count):
    """What paddle.distributed.launch would give each rank."""
    if count == 1:
        return [{}]
    master, *endpoints = (f"127.0.0.1:{port}" for port in free_ports(count + 1))
    shared = {
        "PADDLE_MASTER": master,
        "PADDLE_NNODES": "1",
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        **dict.fromkeys(["PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_SIZE", "PADDLE_GLOBAL_SIZE"], str(count)),
    }
    return [
        shared
        | {"PADDLE_CURRENT_ENDPOINT": endpoint}
        | dict.fromkeys(["PADDLE_TRAINER_ID", "PADDLE_RANK_IN_NODE"], str(rank))
        for rank, endpoint in enumerate(endpoints)
    ]


def _results(pipes, deadline, logs):
    def failure(rank, what):
        return RankError(f"rank {rank} {what}\n{(logs / str(rank)).read_text(errors='replace')[-3000:]}")

    results = [None] * len(pipes)
    while pipes:
        ready = connection.wait(pipes, max(deadline - time.monotonic(), 0))
        if not ready:
            raise failure(min(pipes.values()), "timed out")
        rank = pipes.pop(ready[0])
        try:
            passed, results[rank] = ready[0].recv()
        except EOFError:
            raise failure(rank, "died") from None
        if not passed:
            raise RankError(f"rank {rank} raised\n{results[rank]}")
    return results


def _wait_for_listener(port):
    """A rank that finds no store yet sleeps for three seconds."""
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        time.sleep(0.02)


def _rank(environment, log, answers, function, args, kwargs):
    import paddle.distributed.parallel

    os.setpgrp()
    # A data loader's worker that held this pipe open would hide the rank's death.
    os.register_at_fork(after_in_child=answers.close)
    os.environ.update(environment)
    # Read at import, when this was no rank yet.
    paddle.distributed.parallel._global_parallel_env = None
    multiprocessing.set_start_method("fork", force=True)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if environment.get("PADDLE_TRAINER_ID", "0") != "0":
        _wait_for_listener(int(environment["PADDLE_MASTER"].split(":")[1]))
    try:
        answers.send((True, function(*args, **kwargs)))
    except Exception:
        answers.send((False, traceback.format_exc()))
    # Others may still need this rank's store. It is ended with them, or ends when the tests have gone.
    multiprocessing.parent_process().join()
    os._exit(0)
