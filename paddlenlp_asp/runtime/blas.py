"""Choosing the matrix kernels where a library misjudges the processor. Import it before NumPy and Paddle."""

import os
from pathlib import Path

_PROCESSOR = path.read_text() if (path := Path("/proc/cpuinfo")).is_file() else ""

if "AuthenticAMD" in _PROCESSOR and " avx2 " in _PROCESSOR:
    # MKL ignores an AMD processor's vector units. Its matmul is four times as fast with AVX2 (5), and up to
    # eight times with AVX-512 (7).
    os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "7" if " avx512bw " in _PROCESSOR else "5")
if "GenuineIntel" in _PROCESSOR and " avx512bw " in _PROCESSOR:
    # On a Xeon that NumPy's OpenBLAS does not know, such as Emerald Rapids, it is three times as slow.
    os.environ.setdefault("OPENBLAS_CORETYPE", "SkylakeX")
