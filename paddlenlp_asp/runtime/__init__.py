"""Tensors, devices, layers and ranks: helpers that change nothing in Paddle or PaddleNLP by themselves."""
