"""Speculative decoding for PyTorch."""
