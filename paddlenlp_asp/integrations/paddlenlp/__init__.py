"""The PaddleNLP Trainer. Start with `mixin.py`, which shows a run, a step and a save."""
