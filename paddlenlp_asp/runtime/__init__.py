"""Helpers for tensors, devices, layers, optimizers and ranks, and the tools that patches use.

`optimizers.py` and `random_state.py` put hooks on Paddle and PaddleNLP, once a caller asks for one. Only
`blas.py` acts at import: it sets an environment variable.
"""
