"""Fixes to Paddle and PaddleNLP, grouped by subject."""
