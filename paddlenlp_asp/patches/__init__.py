"""Fixes to Paddle and PaddleNLP, grouped by subject.

They reach into private code, and on another release they could be wrong in silence. So importing any of them
checks both versions. It asks the modules themselves, because pip's pins miss a Paddle that was installed
apart, as a GPU build is, and a source tree on the path.
"""

import re
from importlib import import_module

from ..errors import ASPError

# Paddle comes first, because PaddleNLP may not even import on another.
for _name, _versions, _install in (
    ("paddle", r"3\.3\.\d+(\.post\d+|\+.*)?", "paddlepaddle==3.3.*, or for a GPU paddlepaddle-gpu==3.3.*"),
    ("paddlenlp", r"3\.0\.0b4", "paddlenlp==3.0.0b4"),
):
    _found = import_module(_name).__version__
    if not re.fullmatch(_versions, _found):
        raise ASPError(f"paddlenlp_asp's patches were not written for {_name} {_found}. Install {_install}.")
