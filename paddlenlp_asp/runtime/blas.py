"""Choosing the matrix kernels where a library misjudges the processor. Import it before NumPy and Paddle."""

import os
from pathlib import Path

_PROCESSOR = path.read_text() if (path := Path("/proc/cpuinfo")).is_file() else ""

if "AuthenticAMD" in _PROCESSOR and " avx2 " in _PROCESSOR:
    # On an AMD processor, MKL's matmul is otherwise four times as slow.
    os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
if "GenuineIntel" in _PROCESSOR and " avx512bw " in _PROCESSOR:
    # On a Xeon that NumPy's OpenBLAS does not know, such as Emerald Rapids, it is three times as slow.
    os.environ.setdefault("OPENBLAS_CORETYPE", "SkylakeX")
