"""Imported once, by the process from which ranks on the simulated device fork."""

from importlib import import_module

from tests.device import simulator
from tests.device.simulator import patches

simulator.load_kernels()
patches.install()
import_module("tests.preload")
