"""A simulated accelerator: a plugin device for Paddle's CPU wheel that counts memory and copies to the host.

docs/performance.md says what it can and cannot show.
"""

import ctypes
import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

# Paddle allows bf16 on this name. PaddleNLP does not know it, and so takes no vendor's branches.
NAME = "metax_gpu"
_SOURCES = Path(__file__).parent
_CACHE = _SOURCES.parents[2] / ".device_cache"
_RUNTIME = "plugin/libruntime.so"
# Paddle loads every library in the plugin's folder as a plugin, so this one lies outside it.
_KERNELS = "libkernels.so"


class Counters(ctypes.Structure):
    """This process's device memory in bytes, and its copies from the device to the host.

    An allocation past `capacity` fails with an OSError. A `capacity` of 0 is no limit.
    """

    _fields_ = [(name, ctypes.c_long) for name in ("live", "peak", "capacity", "host_copies", "host_bytes")]

    def reset(self):
        self.peak = self.live
        self.host_copies = self.host_bytes = 0


def obstacle():
    """Why the device cannot be built here, or None."""
    if not shutil.which(_compiler()):
        return f"the simulated device needs a C++ compiler, and there is no {_compiler()}"
    if not any(importlib.metadata.distributions(name="paddlepaddle")):
        return "the simulated device needs Paddle's CPU build"
    return None


@functools.cache
def build():
    """Compile the device unless these sources have been built for this Paddle, and return its folder."""
    paddle = Path(importlib.util.find_spec("paddle").origin).parent
    sources = b"".join(path.read_bytes() for path in sorted([*_SOURCES.glob("*.cc"), *_SOURCES.glob("*.h")]))
    version = f"{paddle} {importlib.metadata.version('paddlepaddle')}".encode()
    folder = _CACHE / hashlib.sha256(sources + version).hexdigest()[:16]
    (folder / _RUNTIME).parent.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            _compile(paddle, folder / _RUNTIME, "runtime.cc", "collectives.cc")
            _compile(paddle, folder / _KERNELS, "kernels.cc")
            (folder / "built").touch()
    return folder


def _compiler():
    return os.environ.get("CXX", "g++")


def _compile(paddle, library, *sources):
    options = ["-std=c++17", "-O3", "-shared", "-fPIC", "-DPADDLE_WITH_CUSTOM_DEVICE"]
    headers = [f"-isystem{paddle}/include", f"-isystem{paddle}/include/third_party"]
    libraries = [f"-L{paddle}/libs", f"-Wl,-rpath,{paddle}/libs", "-lphi_core", "-lcommon"]
    subprocess.run(
        [_compiler(), *options, *headers, *sources, *libraries, "-o", library], cwd=_SOURCES, check=True
    )


def environment():
    """The variables with which importing Paddle loads the device."""
    return {
        "CUSTOM_DEVICE_ROOT": str((build() / _RUNTIME).parent),
        "PADDLE_DISTRI_BACKEND": "xccl",
        "PADDLE_XCCL_BACKEND": NAME,
        # No pool: each tensor is one allocation, rounded up to 256 bytes.
        "FLAGS_allocator_strategy": "auto_growth",
        "FLAGS_auto_growth_chunk_size_in_mb": "0",
        "FLAGS_free_idle_chunk": "1",
        # A missing kernel is an error, not a trip to the host.
        "FLAGS_enable_api_kernel_fallback": "0",
        # Or malloc would map and unmap pages for every tensor, which takes longer than the kernels do.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    }


def load_kernels():
    ctypes.CDLL(str(build() / _KERNELS)).register_kernels(NAME.encode())


@functools.cache
def counters():
    return Counters.in_dll(ctypes.CDLL(str(build() / _RUNTIME)), "counters")
