"""Choosing the matrix kernels where MKL misjudges the processor. Import it before Paddle."""

import os
from pathlib import Path

_CPU_INFO = Path("/proc/cpuinfo")
_PROCESSOR = _CPU_INFO.read_text() if _CPU_INFO.is_file() else ""

if "AuthenticAMD" in _PROCESSOR and " avx2 " in _PROCESSOR:
    # MKL ignores an AMD processor's vector units. Its matmul is four times as fast with AVX2 (5), and up to
    # eight times with AVX-512 (7).
    _MKL_TYPE = "7" if " avx512bw " in _PROCESSOR else "5"
    os.environ.setdefault("MKL_DEBUG_CPU_TYPE", _MKL_TYPE)

# Paddle sets this variable when it is imported, so it is read before.
MAY_USE_ALL_CORES = "OMP_NUM_THREADS" not in os.environ
