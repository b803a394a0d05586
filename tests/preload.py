"""Imported once, by the process from which ranks fork."""

import gc
from importlib import import_module

for name in ("tests.parallel.auto_job", "tests.parallel.checks", "paddlenlp_asp.scripting", "pytest"):
    import_module(name)

# Or each garbage collection in a rank would copy all of these pages.
gc.freeze()
