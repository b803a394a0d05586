"""N:M sparse training for the PaddleNLP Trainer.

`__init__.pyi` lists the public names. Each is imported on first use, so this import is quick.
"""

import lazy_loader

from .errors import require_paddle
from .runtime import blas as _blas  # noqa: F401

_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    try:
        return _import_name(name)
    except ModuleNotFoundError:
        require_paddle()
        raise
